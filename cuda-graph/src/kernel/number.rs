//! Telling integers from floats, so that one passed for the other can be reported.

use std::any::TypeId;

/// A scalar of the right size can still be of the wrong one of these.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Number {
    Integer,
    Float,
}

impl Number {
    pub(crate) fn of<T: 'static>() -> Option<Self> {
        macro_rules! is_among {
            ($($type:ty),*) => { [$(TypeId::of::<$type>()),*].contains(&TypeId::of::<T>()) };
        }
        if is_among!(f32, f64) {
            Some(Self::Float)
        } else {
            is_among!(i32, u32, i64, u64, isize, usize).then_some(Self::Integer)
        }
    }

    /// What the PTX declares for each parameter of a kernel. Newer compilers may declare only the size.
    pub(super) fn of_parameters(ptx: &str, kernel: &str) -> Box<[Option<Self>]> {
        let list = ptx.split(".entry").skip(1).find_map(|entry| {
            let list = entry
                .trim_start()
                .strip_prefix(kernel)?
                .trim_start()
                .strip_prefix('(')?;
            Some(list.split_once(')')?.0)
        });
        let kind = |declaration: &str| match declaration.split_whitespace().next()? {
            _ if declaration.contains('[') => None,
            ".f32" | ".f64" => Some(Self::Float),
            ".u32" | ".s32" | ".u64" | ".s64" => Some(Self::Integer),
            _ => None,
        };
        list.unwrap_or_default()
            .split(".param")
            .skip(1)
            .map(kind)
            .collect()
    }

    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Integer => "an integer",
            Self::Float => "a float",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_kernels_scalars_have_a_kind() {
        let ptx = ".entry k2(.param .f32 a) {}\r\n.visible .entry k (\r\n.param .u64 p,\t.param .f64 x, \
                   .param .align 4 .b8 s[8], .param .b32 raw, .param .f32 v[2]) {}";
        let (integer, float) = (Some(Number::Integer), Some(Number::Float));
        assert_eq!(
            *Number::of_parameters(ptx, "k"),
            [integer, float, None, None, None]
        );
        assert!(Number::of_parameters(ptx, "other").is_empty());
    }
}
