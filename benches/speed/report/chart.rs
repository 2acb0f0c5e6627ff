//! Draws the headline rows from the page's own tables, so that the two cannot disagree.

use super::units::count;

const WIDTH: usize = 760;
const LABEL_WIDTH: usize = 110;
const LONGEST_BAR: f64 = 540.0;
const LINE: usize = 24;

const OURS: &str = "#0b6bcb";
const OTHERS: &str = "#a3adb8";

/// Takes the cells of each row's line.
pub fn draw(rows: &[Vec<&str>]) -> String {
    let mut shapes = String::new();
    let mut y = 0;
    for cells in rows {
        let title = cells[0].split_once(": ").map_or(cells[0], |(_, title)| title);
        let bars = [("tower-lock", cells[1]), ("best peer", cells[2]), ("floor", cells[3])];
        let bars: Vec<_> =
            bars.into_iter().filter_map(|(name, cell)| Some((name, speed(cell)?))).collect();
        let fastest = bars.iter().map(|bar| bar.1).fold(1.0, f64::max);
        y += LINE + 8;
        shapes += &format!("<text x='16' y='{y}' font-weight='600'>{title}</text>\n");
        for &(name, value) in &bars {
            y += LINE;
            let length = LONGEST_BAR * value / fastest;
            let fill = if name == "tower-lock" { OURS } else { OTHERS };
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
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' role='img' font-family='system-ui, sans-serif' \
         font-size='14' fill='#1f2328'>\n\
         <title>Requests per second, with each peer at its best setting</title>\n\
         <rect width='100%' height='100%' rx='6' fill='#fff'/>\n{shapes}</svg>\n"
    )
}

/// The number that a cell starts with.
fn speed(cell: &str) -> Option<f64> {
    cell.split(' ').next()?.replace(',', "").parse().ok()
}
