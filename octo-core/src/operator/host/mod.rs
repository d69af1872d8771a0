//! What every operator of this host's processes needs: a unit's files, and its log.

mod output_file;
mod unit_files;
#[doc(hidden)]
pub mod volatile;

pub use output_file::OutputFile;
pub use unit_files::UnitFiles;
