//! Figures as Markdown, for the terminal and for the docs alike.

mod chart;
pub mod machine;
pub mod publish;
pub mod section;
pub mod standings;
pub mod units;
