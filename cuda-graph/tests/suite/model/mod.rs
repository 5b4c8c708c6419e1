//! Random programs, compared with a sequential model.
