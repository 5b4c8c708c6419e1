//! A module's `__device__` and `__constant__` variables.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::error::{Code, Result};
use super::memory::Memory;
use super::ptx::Variable;

/// The variables of one module. Each gets memory on a device when it is first used there.
#[derive(Default)]
pub struct Variables {
    declared: Vec<Variable>,
    /// By the variable's index and the device.
    addresses: Mutex<HashMap<(usize, usize), usize>>,
}

impl Variables {
    pub fn new(declared: Vec<Variable>) -> Self {
        Self {
            declared,
            ..Self::default()
        }
    }

    /// The address and the size of a variable.
    pub fn find(&self, name: &str, device: usize, memory: &mut Memory) -> Result<(usize, usize)> {
        let index = self.declared.iter().position(|one| one.name == name);
        let index = index.ok_or(Code::cudaErrorSymbolNotFound)?;
        let variable = &self.declared[index];
        let mut addresses = self
            .addresses
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let address = match addresses.get(&(index, device)) {
            Some(&known) => known,
            None => memory.allocate_variable(variable.len, &variable.start, device)?,
        };
        addresses.insert((index, device), address);
        Ok((address, variable.len))
    }

    pub fn unload(&self, memory: &mut Memory) {
        let mut addresses = self
            .addresses
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        for (_, address) in addresses.drain() {
            memory.remove_variable(address);
        }
    }
}
