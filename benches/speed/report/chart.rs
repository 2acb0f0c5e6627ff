//! Draws the headline rows from the page's own tables, so that the two cannot disagree.

use super::{standings::THROUGHPUT_HEADER, units::count};
use crate::groups::HEADLINES;

const WIDTH: usize = 760;
const LABEL_WIDTH: usize = 170;
const LONGEST_BAR: f64 = 480.0;
const LINE: usize = 24;

const OURS: &str = "#0b6bcb";
const OTHERS: &str = "#a3adb8";

struct Panel<'a> {
    title: &'a str,
    bars: Vec<(&'a str, f64)>,
}

/// `None` until the page has all the headline rows.
pub fn draw(page: &str) -> Option<String> {
    let mut shapes = String::new();
    let mut y = 0;
    for row in HEADLINES {
        let Panel { title, bars } = read_panel(page, row)?;
        y += LINE + 8;
        shapes += &format!("<text x='16' y='{y}' font-weight='600'>{title}</text>\n");
        for &(name, value) in &bars {
            y += LINE;
            let length = LONGEST_BAR * value / bars[0].1;
            let fill = if name.starts_with("Lock") { OURS } else { OTHERS };
            let (top, label_x) = (y - 13, LABEL_WIDTH - 8);
            let (value, value_x) = (count(value), LABEL_WIDTH as f64 + length + 8.0);
            shapes += &format!(
                "<text x='{label_x}' y='{y}' text-anchor='end'>{name}</text>\
                 <rect x='{LABEL_WIDTH}' y='{top}' width='{length:.1}' height='17' fill='{fill}'/>\
                 <text x='{value_x:.1}' y='{y}'>{value}/s</text>\n"
            );
        }
        y += 8;
    }
    let height = y + 12;
    Some(format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' role='img' font-family='system-ui, sans-serif' \
         font-size='14' fill='#1f2328'>\n\
         <title>Requests per second, with each peer at its best setting</title>\n\
         <rect width='100%' height='100%' rx='6' fill='#fff'/>\n{shapes}</svg>\n"
    ))
}

/// Each contender once, at its best setting, fastest first.
fn read_panel<'a>(page: &'a str, row: &str) -> Option<Panel<'a>> {
    let section = page.split_once(&format!("#### `{row}`: "))?.1.split("\n#").next()?;
    let lines = section.lines().skip_while(|line| !line.contains(THROUGHPUT_HEADER)).skip(2);
    let mut figures = Vec::new();
    for line in lines.take_while(|line| line.starts_with('|')) {
        let mut cells = line.split('|').skip(1).map(str::trim);
        let (name, throughput) = (cells.next()?, cells.next()?.replace(',', ""));
        if !name.ends_with("release spawned") {
            figures.push((name.split(',').next()?, throughput.parse::<f64>().ok()?));
        }
    }
    figures.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut bars: Vec<(&str, f64)> = Vec::new();
    for (name, throughput) in figures {
        if bars.iter().all(|bar| bar.0 != name) {
            bars.push((name, throughput));
        }
    }
    (!bars.is_empty()).then_some(Panel { title: section.lines().next()?, bars })
}
