//! Twins of the kernels that the simulated tests run.

use cuda_graph_sim::{Launch, register};

type Unary = fn(f32) -> f32;
type Binary = fn((f32, f32)) -> f32;

/// The elements of an operand of one of candle's element-wise kernels. Its first three arguments are the number of
/// elements, the rank, and a table of the sizes and then each operand's strides.
fn operand(k: &Launch<'_>, argument: usize, which: u64) -> Vec<f32> {
    places(k, k.arg(argument), which)
        .map(|at| k.get(at))
        .collect()
}

fn places(k: &Launch<'_>, start: u64, which: u64) -> impl Iterator<Item = u64> {
    let (len, rank, table): (u64, u64, u64) = (k.arg(0), k.arg(1), k.arg(2));
    let (sizes, strides) = match table {
        0 => (vec![len], vec![1]),
        _ => (
            k.read(table, rank),
            k.read(table + 8 * rank * (1 + which), rank),
        ),
    };
    (0..len).map(move |mut index| {
        let mut offset = 0;
        for (size, stride) in sizes.iter().zip(&strides).rev() {
            offset += index % size * stride;
            index /= size;
        }
        start + 4 * offset
    })
}

fn store(k: &Launch<'_>, argument: usize, values: impl Iterator<Item = f32>) {
    let values: Vec<_> = values.collect();
    k.write(k.arg(argument), values.len())
        .copy_from_slice(&values);
}

pub fn install() {
    let unary: [(_, Unary); 5] = [
        ("ucopy_f32", |x| x),
        ("usqr_f32", |x| x * x),
        ("usin_f32", f32::sin),
        ("ucos_f32", f32::cos),
        ("uneg_f32", |x| -x),
    ];
    for (name, function) in unary {
        register(name, move |k| {
            store(k, 4, operand(k, 3, 0).into_iter().map(function))
        });
    }
    let binary: [(_, Binary); 2] = [("badd_f32", |(a, b)| a + b), ("bmul_f32", |(a, b)| a * b)];
    for (name, function) in binary {
        register(name, move |k| {
            store(
                k,
                5,
                operand(k, 3, 0)
                    .into_iter()
                    .zip(operand(k, 4, 1))
                    .map(function),
            );
        });
    }
    register("affine_f32", |k| {
        let (factor, term): (f32, f32) = (k.arg(5), k.arg(6));
        // With no input it works in place.
        let input = if k.arg::<u64>(3) == 0 { 4 } else { 3 };
        store(
            k,
            4,
            operand(k, input, 0).into_iter().map(|x| x * factor + term),
        );
    });
    register("const_set_f32", |k| {
        for at in places(k, k.arg(4), 0) {
            k.set(at, k.arg::<f32>(3));
        }
    });
    register("copy2d_f32", |k| {
        let [rows, width, from, to] = [2, 3, 4, 5].map(|at| u64::from(k.arg::<u32>(at)));
        for row in 0..rows {
            let values = k.read::<f32>(k.arg::<u64>(0) + 4 * row * from, width);
            k.write(k.arg::<u64>(1) + 4 * row * to, width)
                .copy_from_slice(&values);
        }
    });
    register("product", product);

    register("cuda_graph_upload", |k| {
        let words: [u64; 500] = k.arg(0);
        let bytes = words.map(u64::to_ne_bytes);
        for header in words.chunks(2).take(k.grid()[0] as usize) {
            let (offset, len) = ((header[1] >> 32) as usize, header[1] as u32 as usize);
            k.write(header[0], len)
                .copy_from_slice(&bytes.as_flattened()[offset..][..len]);
        }
    });
    register("cuda_graph_copy", |k| {
        let bytes = k.read::<u8>(k.arg(1), k.arg::<u64>(2));
        k.write(k.arg(0), bytes.len()).copy_from_slice(&bytes);
    });
    register("cuda_graph_copy_rows", |k| {
        let copies: [[u64; 5]; 8] = k.arg(0);
        // On a GPU they run side by side, so any order must do.
        for &[target, source, pitches, sizes, unit] in copies[..k.grid()[1] as usize].iter().rev() {
            let halves = |word: u64| [word & 0xffff_ffff, word >> 32].map(|half| half * unit);
            let ([to, from], [width, bytes]) = (halves(pitches), halves(sizes));
            for row in 0..bytes / width {
                let values = k.read::<u8>(source + row * from, width);
                k.write(target + row * to, width).copy_from_slice(&values);
            }
        }
    });
    register("cuda_graph_fill", |k| {
        k.write(k.arg(0), k.arg::<u64>(2))
            .fill(k.arg::<u64>(1) as u8);
    });
}

/// The simulated cuBLAS's kernel. Its argument has four words for each matrix, then the sizes, the batch and the
/// workspace. Columns are contiguous.
fn product(k: &Launch<'_>) {
    let words: [u64; 17] = k.arg(0);
    let [.., rows, columns, inner, batch, workspace] = words;
    if workspace != 0 {
        k.set(workspace, 1u32);
    }
    for (matrix, row, column) in
        (0..batch * rows * columns).map(|i| (i / (rows * columns), i / columns % rows, i % columns))
    {
        let at = |which: usize, row: u64, column: u64| {
            let [start, transposed, leading, stride] =
                std::array::from_fn(|i| words[4 * which + i]);
            let (row, column) = if transposed == 0 {
                (row, column)
            } else {
                (column, row)
            };
            start + 4 * (matrix * stride + column * leading + row)
        };
        let terms =
            (0..inner).map(|i| k.get::<f32>(at(0, row, i)) * k.get::<f32>(at(1, i, column)));
        k.set(at(2, row, column), terms.sum::<f32>());
    }
}
