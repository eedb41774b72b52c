//! Checks that `#[subscriber]` calls, so that a mistake is reported in the handler, with its fix.

use crate::Input;

/// Without it, the error would be at `include`.
#[inline(always)]
pub fn readable<In: Input + ?Sized>() {}

/// The name is the advice: a message of our own would replace the compiler's, which shows the value
/// and the await.
#[inline(always)]
pub fn end_its_scope_before_the_await_or_use_a_send_type<F: Send>(call: F) -> F {
    call
}
