use proc_macro2::TokenStream;
use quote::quote_spanned;
use syn::{Data, DeriveInput, Error, Field, Result, spanned::Spanned};

syn::custom_keyword!(skip);

pub(crate) fn expand(state: &DeriveInput) -> Result<TokenStream> {
    let name = &state.ident;
    let Data::Struct(data) = &state.data else {
        return Err(Error::new_spanned(
            name,
            "`FromRef` can only be derived on a struct",
        ));
    };
    let (generics, arguments, bounds) = state.generics.split_for_impl();
    let mut output = TokenStream::new();
    for (field, member) in data.fields.iter().zip(data.fields.members()) {
        if is_skipped(field)? {
            continue;
        }
        let part = &field.ty;
        output.extend(quote_spanned! {part.span()=>
            impl #generics ::callboard::FromRef<#name #arguments> for #part #bounds {
                fn from_ref(state: &#name #arguments) -> Self {
                    ::core::clone::Clone::clone(&state.#member)
                }
            }
        });
    }
    Ok(output)
}

fn is_skipped(field: &Field) -> Result<bool> {
    let mark = field
        .attrs
        .iter()
        .find(|attribute| attribute.path().is_ident("from_ref"));
    Ok(mark
        .map(|mark| mark.parse_args::<skip>())
        .transpose()?
        .is_some())
}
