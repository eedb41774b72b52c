//! `status`, `pause`, `resume`, `tune` and `lift`, for one replica or for all.

use clap::{Args, Subcommand};

use crate::{
    fleet::Setting,
    ops::{fleet::Order, requests::Tuning},
};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show how a running service is doing
    Status(Reach),
    /// Have a running service start no more calls of a subscription
    Pause(Target),
    /// Undo `pause`
    Resume(Target),
    /// Change a subscription of a running service: in one replica, until that restarts
    Tune {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        tuning: Tuning,
    },
    /// Lift what --all has set, so that every replica goes back to its code and settings
    Lift {
        #[command(flatten)]
        target: Target,
        /// What to lift [default: everything]
        #[arg(id = "SETTING", ignore_case = true)]
        settings: Vec<Setting>,
    },
}

#[derive(Args)]
pub(super) struct Reach {
    /// Every replica, through the broker. A change is stored, and holds until it is lifted
    #[arg(long)]
    all: bool,
}

#[derive(Args)]
pub(super) struct Target {
    /// The subscription's name
    pub(super) subscription: String,
    #[command(flatten)]
    reach: Reach,
}

impl Command {
    pub(super) fn is_for_all(&self) -> bool {
        match self {
            Self::Status(reach) => reach.all,
            Self::Pause(target) | Self::Resume(target) | Self::Tune { target, .. } => {
                target.reach.all
            }
            Self::Lift { .. } => true,
        }
    }

    /// The subscription to change, and how.
    pub(super) fn into_order(self) -> Result<Option<(String, Order)>, String> {
        let (target, order) = match self {
            Self::Status(_) => return Ok(None),
            Self::Pause(target) => (target, Order::Pause),
            Self::Resume(target) => (target, Order::Resume),
            Self::Tune { target, tuning } => (target, Order::Tune(tuning.values()?)),
            Self::Lift { target, settings } => (target, Order::Lift(settings)),
        };
        Ok(Some((target.subscription, order)))
    }
}
