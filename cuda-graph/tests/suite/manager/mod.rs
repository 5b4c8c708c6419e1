//! The graph manager.
