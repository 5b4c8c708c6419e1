//! Turning operations into a plan.
//!
//! What a [`Recorder`] does with an operation depends on its [`RecorderMode`]:
//!
//! | Mode | It | In |
//! |---|---|---|
//! | record | appends it to a plan, which is planned at the end | `recorder.rs` |
//! | capture | also plans it at once, and adds its node to a stream's capture | `capture_cursor.rs` |
//! | compare | compares it with the last recording, and keeps only the differences | `compare.rs` |
//!
//! Foreign work is captured in every mode (`foreign_call.rs`), as a child graph or straight into the capture.
//!
//! # Invariants
//!
//! - A failure that does leave a plan half changed goes through `Recorder::or_fail`, after which the
//!   recording can only be dropped.
//! - Scratch is used only in the recording, and the body, that made it.

mod capture_cursor;
mod capture_rules;
mod causes;
mod checks;
mod compare;
mod foreign_call;
mod foreign_options;
mod keyed_foreign;
mod lend;
mod lent_scratch;
mod own_stream;
mod recorder;
mod stream_capture;

pub(crate) use capture_cursor::{CaptureCursor, CaptureReading};
pub use capture_rules::CaptureMode;
pub(crate) use capture_rules::CaptureRules;
pub(crate) use compare::Differences;
pub use foreign_options::ForeignOptions;
pub(crate) use foreign_options::{ForeignCall, OperandSpans, foreign_order};
pub(crate) use own_stream::OwnStream;
pub(crate) use recorder::{Recorder, RecorderMode};
pub(crate) use stream_capture::StreamCapture;
