//! What is known of candle's kernels, and of this crate's own.

use candle_core::DType;

use super::{Access, WORD};

/// A family of kernels, which differ only in their types.
#[derive(Debug)]
struct Family {
    /// The names without their types, with spaces between them.
    names: &'static str,
    /// A letter for each parameter: `r` for memory that is only read, `w` for memory that is written, and `n` for a number.
    parameters: &'static str,
}

const fn family(names: &'static str, parameters: &'static str) -> Family {
    Family { names, parameters }
}

#[rustfmt::skip]
static FAMILIES: &[Family] = &[
    family("cuda_graph_copy", "wrn"),
    family("cuda_graph_fill", "wnn"),
    family("ucopy uneg urecip uexp ulog usin ucos utanh uerf uceil ufloor uround uabs usqr usqrt", "nnrrw"),
    family("ugelu ugelu_erf urelu usilu usign usigmoid cast", "nnrrw"),
    family("uelu upowf", "nnrnrw"),
    family("affine", "nnrrwnn"),
    family("badd bsub bmul bdiv bminimum bmaximum eq ne lt le gt ge", "nnrrrw"),
    family("where", "nnrrrrw"),
    family("const_set", "nnrnw"),
    family("copy2d", "rwnnnn"),
    family("is", "nnrrrwnnnn"),
    family("gather", "nrrwnnnn"),
    family("s sa", "rrwnnnn"),
    family("ia", "rnrwnnnn"),
    family("rope", "rrrwnnnn"),
    family("rope_i", "rrrwnnn"),
    family("rope_thd", "rrrwnnnnn"),
    family("rmsnorm", "rwrnnn"),
    family("layernorm", "rwrrnnn"),
    family("softmax", "rwn"),
    family("fast_sum fast_sum_small fast_min fast_max fast_argmin fast_argmax", "nnnrrw"),
    family("asort_asc asort_desc", "rwnn"),
    family("conv1d", "nnnnnrrrw"),
    family("conv2d conv_transpose1d", "nnnnnnrrrw"),
    family("conv_transpose2d", "nnnnnnnrrrw"),
    family("im2col1d", "nnnnnnrrw"),
    family("im2col", "nnnnnnnnrrw"),
    family("col2im1d", "nnnnnnrw"),
    family("avg_pool2d max_pool2d", "nnnnnrrw"),
    family("upsample_nearest2d", "nnnnrrw"),
    family("upsample_bilinear2d", "nnnnnnnrrw"),
];

/// A kernel that touches no memory but what its parameters point to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KnownKernel {
    family: &'static Family,
}

impl KnownKernel {
    /// Looks a kernel up that is in one of candle's modules or in ours. A name alone would prove nothing.
    ///
    /// Gives `None` if its parameters are not the listed ones, as they may not be in a later release of candle.
    pub(crate) fn find(name: &str, sizes: &[usize]) -> Option<Self> {
        let mut stem = name;
        while let Some((rest, _)) =
            (stem.rsplit_once('_')).filter(|(_, end)| end.parse::<DType>().is_ok())
        {
            stem = rest;
        }
        let family =
            (FAMILIES.iter()).find(|family| family.names.split(' ').any(|one| one == stem))?;
        let known = Self { family };
        let fits = |(access, &size): (Option<Access>, &usize)| access.is_none() || size == WORD;
        (family.parameters.len() == sizes.len() && known.accesses().zip(sizes).all(fits))
            .then_some(known)
    }

    /// What the kernel does with the memory of each parameter, or `None` for a number.
    pub(crate) fn accesses(self) -> impl Iterator<Item = Option<Access>> {
        self.family.parameters.bytes().map(|letter| match letter {
            b'r' => Some(Access::Read),
            b'w' => Some(Access::Write),
            _ => None,
        })
    }
}
