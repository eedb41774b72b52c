//! Environment variables. A blank one counts as unset, since that is how Compose passes an unset one.

use std::{
    env,
    ffi::{OsStr, OsString},
};

pub(crate) fn is_blank(value: &OsStr) -> bool {
    value.to_string_lossy().trim().is_empty()
}

pub(crate) fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !is_blank(value))
}

pub(crate) fn text_of(name: &str) -> Option<String> {
    variable(name).map(|it| it.to_string_lossy().into_owned())
}
