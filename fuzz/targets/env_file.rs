#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| octo_fuzz::env_file(&String::from_utf8_lossy(input)));
