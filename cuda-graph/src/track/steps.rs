//! Counting the turns of loops, so that tests can hold growth to the size of the job without a clock.

#[cfg(test)]
thread_local! {
    static STEPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Counts so many turns of a loop whose length depends on the job. Outside tests it does nothing.
#[inline(always)]
pub(crate) fn count_steps(_steps: usize) {
    #[cfg(test)]
    STEPS.set(STEPS.get() + _steps);
}

#[cfg(test)]
pub(crate) fn steps_of(job: impl FnOnce()) -> usize {
    STEPS.set(0);
    job();
    STEPS.get()
}

/// Runs `job` at two sizes, of which even the smaller is more than debug builds verify.
#[cfg(test)]
#[track_caller]
pub(crate) fn assert_linear(job: impl Fn(usize)) {
    let [small, large] = [2_100, 21_000].map(|size| steps_of(|| job(size)));
    assert!(
        small > 0 && large <= 15 * small,
        "{small} steps, and {large} at ten times the size"
    );
}
