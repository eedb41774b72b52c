//! Turns `async fn name(..)` into a type `name` that implements `Handle`, and a function `name`
//! that pairs it with its source. A unit struct would do for both, but would then capture every
//! variable of that name in the user's module.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{
    Error, Expr, FnArg, GenericArgument, ItemFn, PathArguments, Result, ReturnType, Type,
    Visibility, ext::IdentExt, spanned::Spanned,
};

pub(crate) fn expand(source: &Expr, mut function: ItemFn) -> Result<TokenStream> {
    let visibility = std::mem::replace(&mut function.vis, Visibility::Inherited);
    let docs: Vec<_> = function
        .attrs
        .extract_if(.., |a| a.path().is_ident("doc"))
        .collect();
    let signature = &function.sig;
    if signature.asyncness.is_none() {
        let help =
            "a handler is async: write `async fn`; if it blocks, mount it with `.threads(n)`";
        return Err(Error::new_spanned(signature.fn_token, help));
    }
    if signature.generics.type_params().next().is_some() {
        let help = "a `#[subscriber]` cannot be generic; implement `Handle` instead";
        return Err(Error::new_spanned(&signature.generics, help));
    }
    let types = signature.inputs.iter().map(|input| match input {
        FnArg::Typed(argument) => Ok(ungrouped(&argument.ty)),
        FnArg::Receiver(_) => Err(Error::new_spanned(input, "for `self`, implement `Handle`")),
    });
    let types = types.collect::<Result<Vec<_>>>()?;
    if let Some(first) = types.first().filter(|it| is_argument(it)) {
        let help = "a handler first takes its message, as in `order: &Order`, and then this";
        return Err(Error::new_spanned(first, help));
    }
    let is_borrowed = |ty: &&&Type| matches!(ty, Type::Reference(it) if is_argument(&it.elem));
    if let Some(borrowed) = types.iter().skip(1).find(is_borrowed) {
        let help = "only the message and the `Context` are borrowed; take this by value, as in `mut tx: Tx`";
        return Err(Error::new_spanned(borrowed, help));
    }
    let payload = match types.first() {
        Some(Type::Reference(reference)) if reference.mutability.is_none() => &reference.elem,
        Some(other) => {
            let help = "a handler borrows its message: write `&` before this type, and no `mut`";
            return Err(Error::new_spanned(other, help));
        }
        None => {
            let help = "a handler first takes its message, as in `order: &Order`";
            return Err(Error::new_spanned(signature, help));
        }
    };

    let item = match ungrouped(payload) {
        Type::Slice(batch) => &batch.elem,
        _ => payload,
    };

    let named_state = types[1..].iter().find_map(|ty| context_state(ty).flatten());
    let (generics, state) = match named_state {
        Some(state) => (quote!(), quote!(#state)),
        None => (quote!(<__S: ::core::marker::Sync>), quote!(__S)),
    };
    let (mut bounds, mut extracts, mut arguments) = (Vec::new(), Vec::new(), Vec::new());
    let (mut begins, mut checks, mut needs) = (Vec::new(), Vec::new(), Vec::new());
    for (index, ty) in types[1..].iter().enumerate() {
        arguments.push(match context_state(ty) {
            Some(Some(_)) => quote!(__ctx),
            Some(None) => quote!(&mut __ctx.without_state()),
            None => {
                let value = format_ident!("__argument{index}");
                let extract = quote_spanned!(ty.span()=> ::callboard::Extract<#state>);
                bounds.push(quote!(#ty: #extract));
                extracts.push(quote!(let #value = <#ty as #extract>::extract(__ctx)?;));
                begins.push(quote!(<#ty as #extract>::begin(__ctx, __transactions).await?;));
                checks.push(quote!(<#ty as #extract>::check_source(__source)?;));
                needs.push(quote!(<#ty as #extract>::declare(__needs);));
                quote!(#value)
            }
        });
    }

    let name = &signature.ident;
    let label = name.unraw().to_string();
    let (output, place) = match &signature.output {
        ReturnType::Default => (quote!(()), name.span()),
        ReturnType::Type(_, output) => (quote!(#output), output.span()),
    };
    let answer = quote_spanned!(place=> <#output as ::callboard::IntoOutcome>::Answer);
    // Not with the name's span, which cannot see this variable if a `macro_rules!` passed the name in.
    let input = quote!(__input);
    let call = quote_spanned! {name.span()=>
        ::callboard::__private::end_its_scope_before_the_await_or_use_a_send_type(#name(#input, #(#arguments),*))
    };
    // Only where needed, since each method repeats the errors of a wrong return type.
    let hooks = (!begins.is_empty()).then(|| {
        quote! {
            #[inline]
            async fn begin_transactions(
                __ctx: &::callboard::Context<'_, (), #state>,
                __transactions: &mut ::callboard::Transactions,
            ) -> ::core::result::Result<(), ::callboard::HandlerOutcome> {
                #(#begins)*
                ::core::result::Result::Ok(())
            }

            fn check_source(
                __source: &::callboard::Source,
            ) -> ::core::result::Result<(), ::std::string::String> {
                #(#checks)*
                ::core::result::Result::Ok(())
            }

            fn declare(__needs: &mut ::callboard::Needs) {
                #(#needs)*
            }
        }
    });
    // Errors in what follows are shown at the return type, and not at the attribute.
    Ok(quote_spanned! {Span::call_site().located_at(place)=>
        #[doc(hidden)]
        #[allow(non_camel_case_types)]
        #visibility struct #name {}

        #(#docs)*
        #visibility fn #name() -> ::callboard::Subscriber<#name, #payload> {
            ::callboard::__private::readable::<#payload>();
            let (__payload, __reply) = {
                use ::callboard::__private::{Known as _, Unknown as _};
                (
                    (&::callboard::__private::Probe::<#item, false>::NEW).schema(),
                    (&::callboard::__private::Probe::<#output, true>::NEW).schema(),
                )
            };
            ::callboard::subscriber(#source, #name {})
                .name(#label)
                .schemas(__payload, __reply)
                .build()
        }

        impl #generics ::callboard::Handle<#payload, #answer, (), (), #state> for #name
        where
            #(#bounds,)*
        {
            #[inline]
            async fn handle(
                &self,
                __input: &#payload,
                _: &(),
                __ctx: &mut ::callboard::Context<'_, (), #state>,
            ) -> ::core::result::Result<#answer, ::callboard::HandlerOutcome> {
                // A payload is an owned type, so `&String` cannot be `&str`.
                #[allow(clippy::ptr_arg)]
                #function
                #(#extracts)*
                let __call = #call.await;
                ::callboard::IntoOutcome::into_outcome(__call)
            }

            #hooks
        }
    })
}

/// A type without the invisible brackets that `macro_rules!` puts around a `$name:ty`.
fn ungrouped(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => ungrouped(&group.elem),
        ty => ty,
    }
}

/// Whether it is named as one of the arguments that follow the message. Only errors rest on this.
fn is_argument(ty: &Type) -> bool {
    let names = ["Entity", "Path", "Publisher", "State", "Tx", "TypedHeaders"];
    let Type::Path(path) = ungrouped(ty) else {
        return false;
    };
    (path.path.segments.last()).is_some_and(|last| names.iter().any(|it| last.ident == it))
}

/// For a reference to a `Context`, the state that it names, if it names one.
fn context_state(ty: &Type) -> Option<Option<&Type>> {
    let Type::Reference(reference) = ty else {
        return None;
    };
    let Type::Path(path) = ungrouped(&reference.elem) else {
        return None;
    };
    let PathArguments::AngleBracketed(generics) = &path.path.segments.last()?.arguments else {
        return Some(None);
    };
    let mut types = generics.args.iter().filter_map(|argument| match argument {
        GenericArgument::Type(ty) => Some(ty),
        _ => None,
    });
    Some(types.nth(1))
}
