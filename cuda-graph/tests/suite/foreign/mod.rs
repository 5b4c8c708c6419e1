//! Foreign work, and raw handles.
