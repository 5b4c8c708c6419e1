//! Branches, loops and child graphs.

use std::ffi::c_void;

use cuda_graph::binding::share_condition;
use cuda_graph::{Condition, ConditionHandle, Queue};

use crate::buffer::cgr_buffer;
use crate::graph::cgr_graph;
use crate::handle::{destroy, get, new_handle};
use crate::pending::Argument;
use crate::queue::{cgr_queue, cgr_work, issue, lend_to_body, on_queue};
use crate::status::{Failure, Result, cgr_status};

/// Issues the operations of one case of a switch. Any result but 0 abandons the step.
pub type cgr_case_work =
    Option<unsafe extern "C" fn(queue: *mut cgr_queue, index: usize, user: *mut c_void) -> i32>;

/// Issues the operations of a loop's body. `turn` holds the number of the turn, from 0, as a `uint32_t`. That
/// handle is lent until the callback returns. Any result but 0 abandons the step.
pub type cgr_turn_work = Option<
    unsafe extern "C" fn(queue: *mut cgr_queue, turn: *const cgr_buffer, user: *mut c_void) -> i32,
>;

/// Issues the kernels that set `condition`, and the branch or the loop that tests it. That handle has no memory, and
/// serves only as their condition and for `cgr_arg_condition`. It is lent until the callback returns. Any result but 0
/// abandons the step.
pub type cgr_condition_work = Option<
    unsafe extern "C" fn(
        queue: *mut cgr_queue,
        condition: *const cgr_buffer,
        user: *mut c_void,
    ) -> i32,
>;

fn null_body() -> Failure {
    Failure::invalid("the callback for the body is null")
}

/// # Safety
/// As for [`get`].
unsafe fn condition_of(buffer: *const cgr_buffer) -> Result<Condition> {
    // SAFETY: the caller's promise.
    if let Ok(handle) = unsafe { get(buffer.cast::<ConditionHandle>()) } {
        return Ok(Condition::from(&**handle));
    }
    // SAFETY: the caller's promise.
    Ok(Condition::from(
        &unsafe { get(buffer) }?.read().cast::<u32>()?,
    ))
}

/// Runs what `then` issues if `condition`, one `uint32_t`, is not 0 when the device gets there. Otherwise it runs
/// what `otherwise` issues, which may be null, and is called second.
///
/// Here and in a loop or a switch, each callback is called once, at once, with a queue of its own. A body may hold
/// anything but host functions and events.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_if(
    queue: *mut cgr_queue,
    condition: *const cgr_buffer,
    then: cgr_work,
    otherwise: cgr_work,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    issue(queue, |queue, _| unsafe {
        let condition = condition_of(condition)?;
        let then = then.ok_or_else(null_body)?;
        let body = |q: &mut Queue<'_>, holds: bool| {
            let work = otherwise.filter(|_| !holds).unwrap_or(then);
            lend_to_body(q, |handle| work(handle, user))
        };
        Ok(match otherwise {
            None => queue.if_then(condition, |q| body(q, true))?,
            Some(_) => queue.if_else(condition, body)?,
        })
    })
}

/// Runs the case whose index `condition`, one `uint32_t`, holds; or none, if there is no such case.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_switch(
    queue: *mut cgr_queue,
    condition: *const cgr_buffer,
    cases: usize,
    work: cgr_case_work,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    issue(queue, |queue, _| unsafe {
        let work = work.ok_or_else(null_body)?;
        let body = |q: &mut Queue<'_>, index| lend_to_body(q, |handle| work(handle, index, user));
        Ok(queue.switch(condition_of(condition)?, cases, body)?)
    })
}

/// Tests `condition`, one `uint32_t`, and runs the body again for as long as it is not 0, but at most `max_turns`
/// times. Unless it is null, `turns` is another `uint32_t`, which counts the turns that have ended.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_while(
    queue: *mut cgr_queue,
    condition: *const cgr_buffer,
    max_turns: u32,
    turns: *const cgr_buffer,
    body: cgr_work,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    issue(queue, |queue, _| unsafe {
        let is_uncapped = max_turns == u32::MAX && get(condition.cast::<ConditionHandle>()).is_ok();
        let condition = condition_of(condition)?;
        let body = body.ok_or_else(null_body)?;
        let body = |q: &mut Queue<'_>| lend_to_body(q, |handle| body(handle, user));
        if turns.is_null() {
            return Ok(queue.while_loop(condition, (!is_uncapped).then_some(max_turns), body)?);
        }
        let mut turns = get(turns)?.write().cast::<u32>()?;
        Ok(queue.counted_while_loop(condition, Some(max_turns), &mut turns, |q, _| body(q))?)
    })
}

/// Runs the body `turns` times. The graph stays small however many those are.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_repeat(
    queue: *mut cgr_queue,
    turns: u32,
    body: cgr_turn_work,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract, and the handle is destroyed once, after its loan.
    issue(queue, |queue, _| unsafe {
        let body = body.ok_or_else(null_body)?;
        Ok(queue.repeat(turns, |q, turn| {
            let turn = new_handle(cgr_buffer::lent(turn));
            let result = lend_to_body(q, |handle| body(handle, turn, user));
            destroy(turn);
            result
        })?)
    })
}

/// Gives `work` a condition that your own kernels set with `cudaGraphSetConditional`. That saves the small kernel that
/// the library otherwise adds for each test. Exactly one branch or loop inside `work` must test it. It is 0 at the
/// start of each launch, and after that the last value set.
///
/// The kernels must then end a loop themselves: give `cgr_while` `UINT32_MAX` for `max_turns`, and null for `turns`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_with_condition(
    queue: *mut cgr_queue,
    work: cgr_condition_work,
    user: *mut c_void,
) -> cgr_status {
    // SAFETY: the contract, and the handle is destroyed once, after its loan.
    on_queue(queue, |queue, _| unsafe {
        let work = work.ok_or_else(null_body)?;
        Ok(queue.with_condition(|q, condition| {
            let condition = new_handle(share_condition(condition));
            let result = lend_to_body(q, |handle| work(handle, condition.cast(), user));
            destroy(condition);
            result
        })?)
    })
}

/// Adds such a condition as an argument for the next `cgr_launch`, where it is a `cudaGraphConditionalHandle`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_arg_condition(
    queue: *mut cgr_queue,
    condition: *const cgr_buffer,
) -> cgr_status {
    on_queue(queue, |_, next| {
        // SAFETY: the contract.
        let handle = unsafe { get(condition.cast::<ConditionHandle>()) }
            .map_err(|_| Failure::invalid("the condition did not come from cgr_with_condition"))?;
        next.arguments.push(Argument::Condition(handle));
        Ok(())
    })
}

/// Runs a whole graph as one operation. It must have no conditionals, and no foreign work that allocates.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_child(queue: *mut cgr_queue, graph: *const cgr_graph) -> cgr_status {
    issue(queue, |queue, _| {
        // SAFETY: the contract.
        Ok(queue.child(&unsafe { get(graph) }?.graph)?)
    })
}
