//! The promises under faults, threads and load.
