//! The Docker operator, on the real engine.

mod operator;
