//! The passes, on launches that are written out by hand.

use candle_core::DType::{self, BF16, F32, U32};
use cuda_graph::{Device, Module};

use super::uses_of;
use crate::fusion::group::{Group, Node, fuse};
use crate::fusion::lift::{Launch, Value, lift};
use crate::fusion::print::{Target, print};
use crate::fusion::terms::{Store, Terms};
use crate::fusion::{compiler, products};
use crate::program::{
    Access, FAMILIES, Family, KnownKernel, Matrix, Meaning, Memory, Place, Product, Shape,
};

const ROWS: u64 = 4;
const COLUMNS: u64 = 64;
const ALL: u64 = ROWS * COLUMNS;

/// The tables of a matrix, of a matrix with a value for each row beside it, and of a transposed one.
const TABLES: [&[u64]; 3] = [
    &[ROWS, COLUMNS, COLUMNS, 1, COLUMNS, 1, COLUMNS, 1],
    &[ROWS, COLUMNS, COLUMNS, 1, 1, 0],
    &[COLUMNS, ROWS, 1, COLUMNS],
];

const TARGET: Target<'static> = Target {
    starts_early: true,
    multiprocessors: 100,
    is_constant: &|memory| matches!(memory, Memory::Outside(_)),
};

/// Reads a launch such as `usqr_f32 256 2 0 w1 t2`. `t`, `w`, `o` and `c` are a temporary, a weight, an output and a table.
fn launch(line: &str) -> Launch {
    let (name, values) = line.split_once(' ').unwrap();
    let value = |word: &str| {
        let memory = match (&word[..1], word[1..].parse::<usize>()) {
            ("t", Ok(index)) => Memory::Temporary(index),
            ("o", Ok(index)) => Memory::Output(index),
            ("c", Ok(index)) => Memory::Constant(index),
            ("w", Ok(index)) => Memory::Outside(index as u64),
            _ => return Value::Number(word.parse().unwrap()),
        };
        Value::Pointer(Place::start_of(memory))
    };
    let values = Vec::from_iter(values.split(' ').map(value));
    let known = KnownKernel::find(name, &vec![8; values.len()]).unwrap_or_else(|| panic!("{line}"));
    let threads = if matches!(known.family.meaning, Meaning::Sum) {
        64
    } else {
        32
    };
    Launch {
        known,
        values,
        blocks: ROWS as u32,
        threads,
    }
}

/// A line that is `?` is an unknown kernel.
fn groups(lines: &[&str], terms: &mut Terms) -> Vec<Group> {
    let tables = TABLES.map(|table| table.iter().flat_map(|word| word.to_ne_bytes()).collect());
    let node = |&line: &&str| {
        if line == "?" {
            return Node {
                uses: Vec::new(),
                is_barrier: true,
                store: None,
            };
        }
        let launch = launch(line);
        let is_whole = |store: &Store| store.fills_temporary(4 * store.count as usize);
        let store =
            lift(&launch, U32, &tables, terms).map(|store| (store.clone(), is_whole(&store)));
        Node {
            uses: uses_of(&launch),
            is_barrier: false,
            store,
        }
    };
    fuse(lines.iter().map(node).collect(), terms)
}

/// Each group's steps, and how many stores it has.
fn fused(lines: &[&str]) -> Vec<(Vec<usize>, usize)> {
    groups(lines, &mut Terms::new())
        .into_iter()
        .map(|group| (group.steps, group.stores.len()))
        .collect()
}

const SOFTMAX_IN_STEPS: [&str; 5] = [
    "fast_max_f32 256 64 2 c0 w0 t0",
    "bsub_f32 256 2 c1 w0 t0 t1",
    "uexp_f32 256 2 0 t1 t2",
    "fast_sum_f32 256 64 2 c0 t2 t3",
    "bdiv_f32 256 2 c1 t2 t3 o0",
];

#[test]
fn a_chain_becomes_one_kernel_that_stores_only_what_others_need() {
    let chain = [
        "usqr_f32 256 2 0 w0 t0",
        "ucopy_f32 256 2 c2 t0 t1",
        "badd_f32 256 2 0 t0 t1 o0",
    ];
    assert_eq!(fused(&chain), [(vec![0, 1, 2], 1)]);
    let read_later = [&chain[..], &["fast_argmax_f32 256 64 2 c0 t1 o1"]].concat();
    assert_eq!(fused(&read_later), [(vec![0, 1, 2], 2), (vec![3], 0)]);
    assert_eq!(fused(&chain[..2]), []);
    assert_eq!(fused(&SOFTMAX_IN_STEPS), [(vec![0, 1, 2, 3, 4], 1)]);
}

#[test]
fn no_step_moves_past_one_that_minds() {
    let (first, last) = ("usqr_f32 256 2 0 w0 t0", "uneg_f32 256 2 0 t0 o0");
    assert_eq!(
        fused(&[first, "fast_argmax_f32 256 64 2 c0 w1 o1", last]),
        [(vec![1], 0), (vec![0, 2], 1)]
    );
    let overwrites_its_source = "const_set_f32 256 2 0 0 w0";
    let overwrites_its_result = "copy2d_f32 w1 t0 4 8 8 64";
    let reads_its_result = "fast_argmax_f32 256 64 2 c0 t0 o1";
    for between in [
        "?",
        overwrites_its_source,
        overwrites_its_result,
        reads_its_result,
    ] {
        let steps = Vec::from_iter(
            fused(&[first, between, last])
                .into_iter()
                .map(|group| group.0),
        );
        assert_eq!(steps, [[0], [1], [2]], "{between}");
    }
}

#[test]
fn no_thread_needs_what_another_of_its_kernel_writes() {
    let transposes_a_softmax = ["softmax_f32 w0 t0 64", "ucopy_f32 256 2 c2 t0 o0"];
    let writes_what_was_read = ["ucopy_f32 256 2 c2 w0 t0", "copy2d_f32 t0 w0 4 64 64 64"];
    let reads_a_part = ["copy2d_f32 w0 t0 4 8 8 64", "uneg_f32 256 2 0 t0 o0"];
    for lines in [transposes_a_softmax, writes_what_was_read, reads_a_part] {
        assert_eq!(fused(&lines), [(vec![0], 1), (vec![1], 1)], "{lines:?}");
    }
    assert_eq!(fused(&["ucopy_f32 256 2 c2 w0 w0"]), [(vec![0], 0)]);
}

#[test]
fn only_weights_are_read_before_the_wait() {
    let mut terms = Terms::new();
    let group = groups(&["badd_f32 256 2 0 t0 w0 o0"], &mut terms).remove(0);
    let printed = print(&group.stores, &[], &TARGET, &mut terms);
    let place = |text| printed.text.find(text).unwrap();
    assert_eq!(
        printed.pointers[1],
        (Place::start_of(Memory::Outside(0)), Access::Read)
    );
    assert!(
        place("= p1[") < place("wait_for_earlier") && place("wait_for_earlier") < place("= p0["),
        "{}",
        printed.text
    );
}

#[test]
fn a_long_program_makes_terms_in_step_with_its_length() {
    let count = |steps: usize| {
        let lines = Vec::from_iter(
            (0..steps).map(|at| format!("badd_f32 256 2 0 t{at} t{at} t{}", at + 1)),
        );
        let mut terms = Terms::new();
        groups(
            &Vec::from_iter(lines.iter().map(String::as_str)),
            &mut terms,
        );
        terms.len()
    };
    assert!(count(5000) < 11 * count(500));
}

/// A launch of a family's kernel for one type.
fn example(family: &Family, element: DType) -> String {
    let (name, meaning) = (family.names, family.meaning);
    let own = element.as_str();
    let (name, values) = match meaning {
        Meaning::Each(_) | Meaning::Compare(_) => {
            let operands = family.parameters[3..]
                .replace('n', "3 ")
                .replace('r', "t0 ")
                .replace('w', "o0 ");
            let name = if matches!(name, "cast" | "where") {
                format!("{name}_u8_{own}")
            } else {
                format!("{name}_{own}")
            };
            (name, format!("{ALL} 2 c0 {}", operands.trim_end()))
        }
        Meaning::CopyBytes => (name.into(), "o0 t0 256".into()),
        Meaning::FillBytes => (name.into(), "o0 7 256".into()),
        Meaning::IndexSelect => (
            format!("{name}_i64_{own}"),
            "256 0 0 t0 w0 o0 1 100 4 64".into(),
        ),
        Meaning::Gather => (
            format!("{name}_u32_{own}"),
            "256 t0 w0 o0 1 100 4 64".into(),
        ),
        Meaning::Scatter => (format!("{name}_u8_{own}"), "t0 t1 o0 4 1 100 64".into()),
        _ => {
            let values = match meaning {
                Meaning::SetAll => "256 2 c2 5 o0",
                Meaning::CopyRows => "t0 o0 4 8 8 64",
                Meaning::Rope => "t0 w0 w1 o0 4 64 16 128",
                Meaning::RopeInterleaved => "t0 w0 w1 o0 4 64 0",
                Meaning::RopeTokensFirst => "t0 w0 w1 o0 2 4 2 16 128",
                Meaning::RmsNorm => "t0 o0 w0 2000 1024 1",
                Meaning::LayerNorm => "t0 o0 w0 w1 64 32 1",
                Meaning::Softmax => "t0 o0 20",
                Meaning::ShortSum => "4 30 2 0 t0 o0",
                _ => "256 64 2 c0 t0 o0",
            };
            (format!("{name}_{own}"), values.into())
        }
    };
    format!("{name} {values}")
}

#[test]
fn every_listed_kernel_is_lifted_and_its_source_compiles() {
    let (mut texts, mut terms) = (Vec::new(), Terms::new());
    let mut add = |lines: &[&str], prefetches: &[_]| {
        let [group] = &groups(lines, &mut terms)[..] else {
            panic!("{lines:?}")
        };
        assert_eq!(group.stores.len(), 1, "{lines:?}");
        texts.push(print(&group.stores, prefetches, &TARGET, &mut terms).text);
    };
    for family in FAMILIES {
        for &element in family.types {
            add(&[&example(family, element)], &[]);
        }
    }
    for cast in ["f32_u8", "f16_u32", "bf16_f16", "i64_f32", "u32_bf16"] {
        add(&[&format!("cast_{cast} 256 2 0 t0 o0")], &[]);
    }
    add(
        &SOFTMAX_IN_STEPS,
        &[(Place::start_of(Memory::Outside(9)), 1 << 16)],
    );
    for (element, ours, transposes, batch) in [
        (0, F32, [1, 0], 1),
        (14, BF16, [1, 0], 1),
        (14, BF16, [0, 0], 3),
    ] {
        let product = Product {
            shape: Shape {
                transposes,
                sizes: [100, 3, 512],
                batch,
                compute: 68,
                algorithm: 0,
            },
            matrices: [Matrix {
                element,
                leading: 512,
                stride: 1 << 16,
            }; 3],
            scalars: [1f32.to_bits(), 0],
            math_mode: 0,
        };
        let text = products::print(&product, [Place::start_of(Memory::Outside(0)); 3], &TARGET)
            .unwrap()
            .text;
        assert!(
            text.contains(ours.as_str()) && text.contains("multiply_rows") == (batch == 1),
            "{text}"
        );
        texts.push(text);
    }
    let kernels = texts
        .iter()
        .enumerate()
        .map(|(at, text)| format!("extern \"C\" __global__ void kernel_{at}{text}"));
    let source = compiler::PRELUDE.to_owned() + &String::from_iter(kernels);
    cuda_graph_sim::init();
    let module = Module::compile(&Device::new(0).unwrap(), &source);
    let module = module.unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(module.kernel_names().unwrap().len(), texts.len());
}
