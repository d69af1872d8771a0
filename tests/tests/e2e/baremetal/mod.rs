//! The bare-metal operator, against real processes.
