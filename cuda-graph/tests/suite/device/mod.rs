//! Devices, streams and events, the order of their work, and releasing what is dropped.

mod completion;
mod devices;
mod drops;
mod guest;
mod hazards;
mod lifetimes;
mod ordering;
mod raw_streams;
mod streams;
