//! [`Outputs`].

use candle_core::Tensor;

/// What a wrapped function may return: a `Tensor`, an array of them, or a `Vec` of them.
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
}
