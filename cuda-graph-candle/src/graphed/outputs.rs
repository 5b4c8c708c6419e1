//! What a wrapped function may return.

use candle_core::Tensor;

/// What a wrapped function may return: a `Tensor`, or a tuple, an array or a `Vec` of them.
pub trait Outputs: sealed::Outputs {}

impl<T: sealed::Outputs> Outputs for T {}

pub(crate) mod sealed {
    use super::Tensor;

    pub trait Outputs {
        fn into_tensors(self) -> Vec<Tensor>;

        /// `tensors` is as long as a list that `into_tensors` gave.
        fn from_tensors(tensors: Vec<Tensor>) -> Self;
    }

    impl Outputs for Vec<Tensor> {
        fn into_tensors(self) -> Self {
            self
        }

        fn from_tensors(tensors: Self) -> Self {
            tensors
        }
    }

    impl<const M: usize> Outputs for [Tensor; M] {
        fn into_tensors(self) -> Vec<Tensor> {
            self.into()
        }

        fn from_tensors(tensors: Vec<Tensor>) -> Self {
            tensors
                .try_into()
                .expect("the function returned an array of this length")
        }
    }

    impl Outputs for Tensor {
        fn into_tensors(self) -> Vec<Tensor> {
            vec![self]
        }

        fn from_tensors(tensors: Vec<Tensor>) -> Self {
            let [only] = Outputs::from_tensors(tensors);
            only
        }
    }

    macro_rules! tuples {
        ($(($($name:ident)*))*) => {$(
            impl Outputs for ($(tuples!(@type $name),)*) {
                fn into_tensors(self) -> Vec<Tensor> {
                    let ($($name,)*) = self;
                    vec![$($name),*]
                }

                fn from_tensors(tensors: Vec<Tensor>) -> Self {
                    let [$($name),*] = Outputs::from_tensors(tensors);
                    ($($name,)*)
                }
            }
        )*};
        (@type $name:ident) => { Tensor };
    }
    tuples!((a) (a b) (a b c) (a b c d) (a b c d e) (a b c d e f) (a b c d e f g) (a b c d e f g h));
}
