//! Callboard's macros. Use them through the `callboard` crate.

mod from_ref;
mod subscriber;

use proc_macro::TokenStream;
use quote::quote;
use syn::{DeriveInput, Error, Expr, ItemFn, parse_macro_input};

/// Makes an `async fn` a handler for the source in the attribute, ready for `include`.
///
/// The source is any expression, evaluated at `include`. Leave it out where the mount names one, as
/// `include_kinds` does.
///
/// The first argument is the payload, by
/// reference. A slice makes it a batch handler, so for a message's bytes take `&Raw` and not `&[u8]`.
/// Any others are `&mut Context` or extractors, such as `State<T>`. It returns `()`,
/// `HandlerOutcome`, `Reply(value)`, a `Vec<HandlerOutcome>` for a batch, or a `Result` of one of them.
///
/// The function can then no longer be called directly. Test it through `TestApp`.
#[proc_macro_attribute]
pub fn subscriber(source: TokenStream, function: TokenStream) -> TokenStream {
    let source = match source.is_empty() {
        true => quote!("").into(),
        false => source,
    };
    let source = parse_macro_input!(source as Expr);
    let function = parse_macro_input!(function as ItemFn);
    subscriber::expand(&source, function)
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

/// Writes `main` for a function that returns an app, or a `Result` of one. It may be async.
///
/// That `main` logs to standard error (filtered by `RUST_LOG`), runs the app until SIGINT or
/// SIGTERM, and exits with 1 if it fails. It reads settings from `--settings` and the environment, and
/// has the subcommands that `--help` lists. The function stays as it is, for tests to call.
#[proc_macro_attribute]
pub fn app(arguments: TokenStream, function: TokenStream) -> TokenStream {
    parse_macro_input!(arguments as syn::parse::Nothing);
    let function = parse_macro_input!(function as ItemFn);
    let signature = &function.sig;
    let name = &signature.ident;
    if !signature.inputs.is_empty() || name == "main" {
        let help = "write it as `fn app() -> impl App`, with no arguments; it may be async, and may return a `Result`";
        return Error::new_spanned(signature, help)
            .into_compile_error()
            .into();
    }
    let wait = signature.asyncness.map(|_| quote!(.await));
    quote! {
        #function

        fn main() -> ::std::process::ExitCode {
            ::callboard::__private::main(async || #name() #wait)
        }
    }
    .into()
}

/// Lets a handler take any field of this state as `State<T>`.
///
/// Mark a field `#[from_ref(skip)]` if it is not `Clone`, or if another has the same type.
#[proc_macro_derive(FromRef, attributes(from_ref))]
pub fn from_ref(state: TokenStream) -> TokenStream {
    let state = parse_macro_input!(state as DeriveInput);
    from_ref::expand(&state)
        .unwrap_or_else(Error::into_compile_error)
        .into()
}
