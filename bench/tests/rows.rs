//! Every row's sides compute what the host does, at tiny sizes. No time is looked at.

use cuda_graph_bench::report::Row;
use cuda_graph_bench::{Bench, ROWS, model};
use cuda_graph_sim::{Launch, register};

fn register_twins() {
    fn step(k: &Launch<'_>) {
        for x in k.write(k.arg(0), k.arg::<u32>(2)).iter_mut() {
            *x = model::step(*x, k.arg(1));
        }
    }
    register("step", step);
    register("step_early", step);
    register("weigh", |k| {
        let weights = k.read(k.arg(1), k.arg::<u32>(2));
        for (x, weight) in k.write(k.arg(0), weights.len()).iter_mut().zip(weights) {
            *x = model::step(*x, weight);
        }
    });
    register("heavy", |k| heavy(k, k.arg(0), k.arg(1), k.arg(2)));
    register("heavy_into", |k| heavy(k, k.arg(1), k.arg(2), k.arg(3)));
    register("combine", combine);
    register("combine_slowly", combine);
    register("decrement", |k| k.set(k.arg(0), k.get::<u32>(k.arg(0)) - 1));
    register("subtract_and_test", |k| {
        let left = k.get::<u32>(k.arg(0)) - k.arg::<u32>(1);
        k.set(k.arg(0), left);
        k.set_conditional(k.arg(2), (left != 0).into());
    });
}

fn combine(k: &Launch<'_>) {
    let [a, b] = [2, 4].map(|at| k.read(k.arg(at), k.arg::<u32>(at + 1)));
    let result = model::combine(k.arg::<u32>(1) as usize, &a, &b);
    k.write(k.arg(0), result.len()).copy_from_slice(&result);
}

fn heavy(k: &Launch<'_>, from: u64, rounds: u32, n: u32) {
    let from = k.read(from, n);
    for (to, from) in k.write(k.arg(0), n).iter_mut().zip(from) {
        *to = model::heavy(from, rounds);
    }
}

fn check(id: &str) {
    cuda_graph_sim::exclusive(|| {
        register_twins();
        let bench = Bench::tiny(!cuda_graph_sim::is_simulated()).unwrap();
        if let Err(error) = (Row::find(id).unwrap().run)(&bench) {
            panic!("{error:#}");
        }
    });
}

macro_rules! rows {
    ($($id:ident)*) => {
        mod every_side_gives_the_right_result {
            $(#[test]
            fn $id() {
                super::check(stringify!($id));
            })*
        }

        #[test]
        fn every_row_is_tested() {
            let ids: Vec<_> = ROWS.iter().map(|row| row.id).collect();
            assert_eq!(ids, [$(stringify!($id)),*]);
        }
    };
}

rows! {
    replay replay_buffers alternate eager threads threads_shared branches branches_scratch shapes
    shapes_launch shapes_mixed wide wide_body patch rerecord rerecord_view rerecord_buffer
    rerecord_edge pool churn arena arena_any_order scratch_layers scratch_rising grow wake pipeline
    device_loop early_launch build wide_build build_growth
}
