//! One subscription for the answers to all that a connection asks, since accounts limit them.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
};

use async_nats::{Client, Message, Subject, Subscriber};
use callboard_core::BrokerError;
use foldhash::HashMap;
use futures_util::StreamExt;
use tokio::{
    sync::{Mutex, mpsc},
    task::JoinSet,
};

use super::refusals::names;

/// Boxed, since a channel begins with room for 32, and many an inbox gets one answer.
type Arrival = (usize, Box<Message>);

pub(crate) struct Answers {
    client: Client,
    /// What it is subscribed to, and the task that reads that.
    subscription: RefCell<Option<(Rc<str>, JoinSet<()>)>>,
    subscribing: Mutex<()>,
    opened: Cell<u64>,
    waiting: RefCell<HashMap<u64, mpsc::UnboundedSender<Arrival>>>,
}

/// Where the answers to one batch arrive, each with its message's place in the batch. Nothing of
/// it stays behind when it is dropped.
pub(crate) struct Inbox {
    answers: Rc<Answers>,
    number: u64,
    /// Of its reply subjects.
    prefix: String,
    /// The subscription that it depends on.
    pub(crate) pattern: Rc<str>,
    /// Whether that was made for it.
    pub(crate) is_first: bool,
    pub(crate) arrivals: mpsc::UnboundedReceiver<Arrival>,
}

impl Answers {
    pub(crate) fn new(client: Client) -> Rc<Self> {
        Rc::new(Self {
            client,
            subscription: RefCell::default(),
            subscribing: Mutex::new(()),
            opened: Cell::new(0),
            waiting: RefCell::default(),
        })
    }

    pub(crate) async fn inbox(self: &Rc<Self>) -> Result<Inbox, BrokerError> {
        let _alone = self.subscribing.lock().await;
        let known = self.subscription.borrow().as_ref().map(|it| it.0.clone());
        let is_first = known.is_none();
        let pattern = match known {
            Some(pattern) => pattern,
            None => self.subscribe().await?,
        };
        let number = self.opened.replace(self.opened.get() + 1);
        let (sender, arrivals) = mpsc::unbounded_channel();
        self.waiting.borrow_mut().insert(number, sender);
        Ok(Inbox {
            answers: self.clone(),
            number,
            prefix: format!("{}{number}.", pattern.trim_end_matches("*.*")),
            pattern,
            is_first,
            arrivals,
        })
    }

    async fn subscribe(self: &Rc<Self>) -> Result<Rc<str>, BrokerError> {
        let pattern = format!("{}.*.*", self.client.new_inbox());
        let answers = self.client.subscribe(pattern.clone()).await;
        let answers = answers.map_err(BrokerError::unavailable)?;
        let (pattern, mut task) = (Rc::<str>::from(pattern), JoinSet::new());
        task.spawn_local(sort(answers, Rc::downgrade(self)));
        self.subscription.replace(Some((pattern.clone(), task)));
        Ok(pattern)
    }

    /// If the server has refused the subscription, the next inbox tries again.
    pub(crate) fn hear(&self, denial: &str) {
        let mut subscription = self.subscription.borrow_mut();
        subscription.take_if(|(pattern, _)| names(denial, pattern));
    }

    pub(crate) fn close(&self) {
        self.subscription.take();
    }
}

impl Inbox {
    pub(crate) fn reply_subject(&self, index: usize) -> Subject {
        let mut index_text = itoa::Buffer::new();
        [&self.prefix, index_text.format(index)].concat().into()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.answers.waiting.borrow_mut().remove(&self.number);
    }
}

async fn sort(mut arrivals: Subscriber, answers: Weak<Answers>) {
    while let (Some(answer), Some(answers)) = (arrivals.next().await, answers.upgrade()) {
        let mut tokens = answer
            .subject
            .rsplit('.')
            .map(|token| token.parse::<u64>().ok());
        if let (Some(Some(index)), Some(Some(number))) = (tokens.next(), tokens.next())
            && let Some(inbox) = answers.waiting.borrow().get(&number)
        {
            let _ = inbox.send((index as usize, Box::new(answer)));
        }
    }
}
