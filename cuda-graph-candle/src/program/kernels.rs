//! What is known of candle's kernels, and of this crate's own. A new operation is one more entry in [`FAMILIES`].

use candle_core::DType::{self, BF16, F16, F32, I64, U8, U32};

use super::{Access, WORD};

/// What a kernel computes, as far as `fusion` can say it again.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Meaning {
    /// Only the kernel's reads and writes are known.
    Opaque,
    /// An element-wise kernel, whose parameters are a count, a rank, a table of strides, and then its operands and its
    /// target. The string is the C++ for one element, in terms of `kernels/prelude.cuh`. `$0` is the first operand or
    /// number, and `$T` the result's type.
    Each(&'static str),
    /// A kernel like `Each` whose result is a `u8`.
    Compare(&'static str),
    CopyBytes,
    FillBytes,
    SetAll,
    CopyRows,
    IndexSelect,
    Gather,
    Scatter,
    /// Rotary embedding, of the two halves of each head.
    Rope,
    /// Rotary embedding, of neighbouring elements.
    RopeInterleaved,
    /// Rotary embedding, of the two halves, with the tokens before the heads.
    RopeTokensFirst,
    RmsNorm,
    LayerNorm,
    Softmax,
    Sum,
    ShortSum,
    Largest,
    Smallest,
}
use Meaning::*;

/// A family of kernels, which differ only in their types.
#[derive(Debug)]
pub(crate) struct Family {
    /// The kernels' names without their types, with spaces between them.
    pub(crate) names: &'static str,
    /// A letter for each parameter: `r` for memory that is only read, `w` for memory that is written, and `n` for a number.
    pub(crate) parameters: &'static str,
    /// The types for which the meaning holds. A kernel's type is the last in its name.
    pub(crate) types: &'static [DType],
    pub(crate) meaning: Meaning,
}

const fn family(
    names: &'static str,
    parameters: &'static str,
    types: &'static [DType],
    meaning: Meaning,
) -> Family {
    Family {
        names,
        parameters,
        types,
        meaning,
    }
}

/// The types that generated kernels have.
pub(crate) const ALL: &[DType] = &[F32, F16, BF16, U8, U32, I64];
const FLOATS: &[DType] = &[F32, F16, BF16];
/// For f16, CUDA's own functions have corrections that are not worth repeating.
const NOT_F16: &[DType] = &[F32, BF16];

const UNARY: &str = "nnrrw";
const BINARY: &str = "nnrrrw";
const REDUCTION: &str = "nnnrrw";

#[rustfmt::skip]
pub(crate) static FAMILIES: &[Family] = &[
    family("ucopy",           UNARY,        ALL,     Each("$0")),
    family("cast",            UNARY,        ALL,     Each("convert<$T>($0)")),
    family("uneg",            UNARY,        FLOATS,  Each("negate($0)")),
    family("uabs",            UNARY,        FLOATS,  Each("magnitude($0)")),
    family("usqr",            UNARY,        FLOATS,  Each("mul($0, $0)")),
    family("usqrt",           UNARY,        FLOATS,  Each("root($0)")),
    family("urecip",          UNARY,        FLOATS,  Each("inverse($0)")),
    family("uexp",            UNARY,        FLOATS,  Each("exponential($0)")),
    family("ulog",            UNARY,        NOT_F16, Each("logarithm($0)")),
    family("usin",            UNARY,        NOT_F16, Each("to<$T>(sinf(wide($0)))")),
    family("ucos",            UNARY,        NOT_F16, Each("to<$T>(cosf(wide($0)))")),
    family("utanh",           UNARY,        FLOATS,  Each("to<$T>(tanhf(wide($0)))")),
    family("uerf",            UNARY,        FLOATS,  Each("to<$T>(erff(wide($0)))")),
    family("uceil",           UNARY,        FLOATS,  Each("to<$T>(ceilf(wide($0)))")),
    family("ufloor",          UNARY,        FLOATS,  Each("to<$T>(floorf(wide($0)))")),
    family("uround",          UNARY,        FLOATS,  Each("to<$T>(roundf(wide($0)))")),
    family("usign",           UNARY,        FLOATS,  Each("to<$T>((f32)((wide($0) > 0) - (wide($0) < 0)))")),
    family("urelu",           UNARY,        FLOATS,  Each("larger($0, to<$T>(0.f))")),
    family("usilu",           UNARY,        FLOATS,  Each("silu($0)")),
    family("usigmoid",        UNARY,        FLOATS,  Each("sigmoid($0)")),
    family("ugelu",           UNARY,        FLOATS,  Each("gelu($0)")),
    family("ugelu_erf",       UNARY,        FLOATS,  Each("mul($0, to<$T>(normcdff(wide($0))))")),
    family("uelu",            "nnrnrw",     FLOATS,  Each("wide($1) > 0 ? $1 : mul($0, sub(exponential($1), to<$T>(1.f)))")),
    family("upowf",           "nnrnrw",     FLOATS,  Each("to<$T>(powf(wide($1), wide($0)))")),
    family("affine",          "nnrrwnn",    ALL,     Each("mul_add($0, $1, $2)")),
    family("badd",            BINARY,       ALL,     Each("add($0, $1)")),
    family("bsub",            BINARY,       ALL,     Each("sub($0, $1)")),
    family("bmul",            BINARY,       ALL,     Each("mul($0, $1)")),
    family("bdiv",            BINARY,       FLOATS,  Each("divide($0, $1)")),
    family("bminimum",        BINARY,       ALL,     Each("smaller($0, $1)")),
    family("bmaximum",        BINARY,       ALL,     Each("larger($0, $1)")),
    family("eq",              BINARY,       ALL,     Compare("wide($0) == wide($1)")),
    family("ne",              BINARY,       ALL,     Compare("wide($0) != wide($1)")),
    family("lt",              BINARY,       ALL,     Compare("wide($0) < wide($1)")),
    family("le",              BINARY,       ALL,     Compare("wide($0) <= wide($1)")),
    family("gt",              BINARY,       ALL,     Compare("wide($0) > wide($1)")),
    family("ge",              BINARY,       ALL,     Compare("wide($0) >= wide($1)")),
    family("where",           "nnrrrrw",    ALL,     Each("wide($0) ? $1 : $2")),
    family("cuda_graph_copy", "wrn",        ALL,     CopyBytes),
    family("cuda_graph_fill", "wnn",        ALL,     FillBytes),
    family("const_set",       "nnrnw",      ALL,     SetAll),
    family("copy2d",          "rwnnnn",     ALL,     CopyRows),
    family("is",              "nnrrrwnnnn", ALL,     IndexSelect),
    family("gather",          "nrrwnnnn",   ALL,     Gather),
    family("s",               "rrwnnnn",    ALL,     Scatter),
    family("rope",            "rrrwnnnn",   FLOATS,  Rope),
    family("rope_i",          "rrrwnnn",    FLOATS,  RopeInterleaved),
    family("rope_thd",        "rrrwnnnnn",  FLOATS,  RopeTokensFirst),
    family("rmsnorm",         "rwrnnn",     FLOATS,  RmsNorm),
    family("layernorm",       "rwrrnnn",    FLOATS,  LayerNorm),
    family("softmax",         "rwn",        FLOATS,  Softmax),
    // For f16 it adds in f16, in another order.
    family("fast_sum",        REDUCTION,    NOT_F16, Sum),
    family("fast_sum_small",  REDUCTION,    FLOATS,  ShortSum),
    family("fast_max",        REDUCTION,    FLOATS,  Largest),
    family("fast_min",        REDUCTION,    FLOATS,  Smallest),

    family("fast_argmin fast_argmax", REDUCTION,     &[], Opaque),
    family("sa",                      "rrwnnnn",     &[], Opaque),
    family("ia",                      "rnrwnnnn",    &[], Opaque),
    family("asort_asc asort_desc",    "rwnn",        &[], Opaque),
    family("conv1d",                  "nnnnnrrrw",   &[], Opaque),
    family("conv2d conv_transpose1d", "nnnnnnrrrw",  &[], Opaque),
    family("conv_transpose2d",        "nnnnnnnrrrw", &[], Opaque),
    family("im2col1d",                "nnnnnnrrw",   &[], Opaque),
    family("im2col",                  "nnnnnnnnrrw", &[], Opaque),
    family("col2im1d",                "nnnnnnrw",    &[], Opaque),
    family("avg_pool2d max_pool2d",   "nnnnnrrw",    &[], Opaque),
    family("upsample_nearest2d",      "nnnnrrw",     &[], Opaque),
    family("upsample_bilinear2d",     "nnnnnnnrrw",  &[], Opaque),
];

/// A kernel that touches no memory but what its parameters point to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KnownKernel {
    pub(crate) family: &'static Family,
    /// The first and the last type in the kernel's name. The first is that of its first operand, such as a cast's
    /// source or an index. A kernel that moves bytes has none.
    pub(crate) types: Option<[DType; 2]>,
}

impl KnownKernel {
    /// Looks a kernel up that is in one of candle's modules or in ours. A name alone would prove nothing.
    ///
    /// Gives `None` if its parameters are not the listed ones, as they may not be in a later release of candle.
    pub(crate) fn find(name: &str, sizes: &[usize]) -> Option<Self> {
        let mut stem = name;
        let mut types = None::<[DType; 2]>;
        while let Some((rest, end)) = stem.rsplit_once('_')
            && let Ok(first) = end.parse()
        {
            (stem, types) = (rest, Some([first, types.map_or(first, |[_, last]| last)]));
        }
        let family =
            (FAMILIES.iter()).find(|family| family.names.split(' ').any(|one| one == stem))?;
        let known = Self { family, types };
        let fits = |(access, &size): (Option<Access>, &usize)| {
            size == WORD || (access.is_none() && size < WORD)
        };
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

    /// The size of an element, if the kernel is a `copy2d`.
    pub(crate) fn copies_rows_of(self) -> Option<usize> {
        let [_, element] = self
            .types
            .filter(|_| matches!(self.family.meaning, CopyRows))?;
        Some(element.size_in_bytes())
    }

    /// Whether the kernel is a norm or a softmax, which candle runs on a single warp for each row.
    pub(crate) fn is_slow_on_rows(self) -> bool {
        matches!(self.family.meaning, RmsNorm | LayerNorm | Softmax)
    }
}
