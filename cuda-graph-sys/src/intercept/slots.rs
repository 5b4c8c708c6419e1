//! A [`Slot`] for every function of the toolkit in use, under the function's name.

#![allow(clippy::type_complexity)]

use super::Slot;
use crate::types::*;

macro_rules! runtime_functions {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {$(
        #[doc = concat!("Replaces `", stringify!($name), "`.")]
        pub static $name: Slot<unsafe fn($($type),*) $(-> $result)?> = Slot::empty();
    )*};
}

include_functions!();
