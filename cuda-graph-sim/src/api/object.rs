//! User objects.

use std::sync::Arc;

use cuda_graph_sys::{
    cudaHostFn_t, cudaUserObject_t, cudaUserObjectFlags, cudaUserObjectRetainFlags,
};

use super::argument::Out;
use crate::model::Lock;
use crate::model::error::{INVALID, Result, ensure};
use crate::model::handle::Handle;
use crate::model::host::UserObject;
use crate::model::work::HostFunction;
use crate::{Violation, ViolationKind};

pub fn create(
    sim: &mut Lock,
    out: Out<cudaUserObject_t>,
    data: usize,
    destructor: cudaHostFn_t,
    count: u32,
    flags: u32,
) -> Result {
    ensure(
        count > 0 && flags == cudaUserObjectFlags::cudaUserObjectNoDestructorSync.0,
        INVALID,
    )?;
    let object = UserObject::new(
        HostFunction {
            function: destructor.ok_or(INVALID)?,
            data,
        },
        sim.host.clone(),
    );
    out.set_pointer(sim.objects.insert((Arc::new(object), count)))
}

pub fn release(sim: &mut Lock, object: Handle, count: u32) -> Result {
    ensure(count > 0, INVALID)?;
    let left = sim.objects.get_to_release(object)?.1.checked_sub(count);
    match left.ok_or_else(|| {
        Violation::new(
            ViolationKind::DoubleFree,
            "more references are released than held",
        )
    })? {
        0 => drop(sim.objects.remove(object)),
        left => sim.objects[object].1 = left,
    }
    Ok(())
}

pub fn retain_in_graph(
    sim: &mut Lock,
    graph: Handle,
    object: Handle,
    count: u32,
    flags: u32,
) -> Result {
    ensure(
        count > 0 && flags <= cudaUserObjectRetainFlags::cudaGraphUserObjectMove.0,
        INVALID,
    )?;
    let retained = sim.objects.get(object)?.0.clone();
    sim.graphs.get_mut(graph)?.objects.push(retained);
    if flags == 0 {
        Ok(())
    } else {
        release(sim, object, count)
    }
}
