//! The Docker operator, against a real engine.
