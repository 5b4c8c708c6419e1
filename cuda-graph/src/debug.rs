//! One way to print the library's handles, whose fields would tell a user nothing.

/// Implements `Debug` as a struct of the given fields, which are worked out from `$this`.
macro_rules! debug_as {
    ($(<$generic:ident>)? $name:ident $(<$($argument:tt),*>)?, |$this:pat_param| $($field:ident: $value:expr),*) => {
        impl $(<$generic>)? std::fmt::Debug for $name $(<$($argument),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &$value))*.finish_non_exhaustive()
            }
        }
    };
}
