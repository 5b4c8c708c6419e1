//! [`Queue`], and where its operations go.
//!
//! A queue's methods build an operation and hand it to a [`Destination`]: a stream, which runs it now, or a
//! [`Recorder`]. What a recorder does with it depends on its [`RecorderMode`]:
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
//! - A refused operation changes nothing. `Queue::operation` clears its `after` and `label`, and is the
//!   only way to a recorder, apart from the short way for a repeated launch, which cannot fail.
//! - A failure that does leave a plan half changed goes through `Recorder::or_fail`, after which the
//!   recording can only be dropped.
//! - Scratch is used only in the recording, and the body, that made it.

mod capture_cursor;
mod capture_rules;
mod checks;
mod compare;
mod emptied;
mod foreign;
mod foreign_call;
mod keyed_foreign;
mod lend;
mod lent_scratch;
mod memory_ops;
mod queue;
mod recorder;
mod stream_capture;
mod transfer;

pub(crate) use capture_cursor::{CaptureCursor, CaptureReading};
pub use capture_rules::CaptureMode;
pub(crate) use capture_rules::CaptureRules;
pub(crate) use compare::Differences;
pub(crate) use emptied::sink_for;
pub use foreign::ForeignOptions;
pub(crate) use foreign::{ForeignCall, foreign_order};
pub use memory_ops::Strides;
pub(crate) use memory_ops::{FillElement, with_copy, with_fill};
pub(crate) use queue::Destination;
pub use queue::Queue;
pub(crate) use recorder::{Recorder, RecorderMode};
pub(crate) use stream_capture::StreamCapture;
