// Drawn, since fonts differ in which of these symbols they have. Each fits a 16 by 16 square.
import { svg } from "./dom";

export const ICONS = {
  start: "M4 3v10M13 3.5 6.5 8l6.5 4.5z",
  back: "M10 3.5 5.5 8l4.5 4.5",
  play: "M5 3l8 5-8 5z",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  step: "M6 3.5 10.5 8 6 12.5",
  end: "M12 3v10M3 3.5 9.5 8 3 12.5z",
  resume: "M2.5 4l5 4-5 4zM8.5 4l5 4-5 4z",
  into: "M8 2v7.5M4.8 6.5 8 9.7l3.2-3.2M8 13.5v.01",
  out: "M8 10V2.5M4.8 5.5 8 2.3l3.2 3.2M8 13.5v.01",
  undo: "M5.5 3 2.5 6l3 3M3 6h6.5a3.5 3.5 0 0 1 0 7H7",
  redo: "M10.5 3l3 3-3 3M13 6H6.5a3.5 3.5 0 0 0 0 7H9",
  edited: "M4 12l.7-2.8 5.5-5.5 2.1 2.1-5.5 5.5z",
  open: "M3.5 6 8 10.5 12.5 6",
  unfold: "M4.5 6 8 2.5 11.5 6M4.5 10 8 13.5 11.5 10",
  fold: "M4.5 2.5 8 6l3.5-3.5M4.5 13.5 8 10l3.5 3.5",
  larger: "M8 3.5v9M3.5 8h9",
  smaller: "M3.5 8h9",
  fit: "M3 6V3h3M10 3h3v3M13 10v3h-3M6 13H3v-3",
  screen: "M2.5 3.5h11v7.5h-11zM5.5 13.5h5",
  waiting: "M8 4.5a3.5 3.5 0 1 0 .01 0",
  ready: "M5.5 4l6 4-6 4z",
  running: "M8 3.5a4.5 4.5 0 1 0 .01 0z",
  done: "M3.5 8.5l3 3 6-7",
  stalled: "M5.5 4v8M10.5 4v8",
  blamed: "M8 3v6M8 12.5v.01",
  failed: "M4 4l8 8M12 4l-8 8",
};

export function icon(name: keyof typeof ICONS): SVGSVGElement {
  return svg("svg", { class: "wb-icon", viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
}
