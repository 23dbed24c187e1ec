// An open group, and the dots by which tensors enter and leave it.
import { svg } from "../dom";
import { ICONS } from "../icons";
import type { Box } from "../scene";
import { FRAME_HEADER } from "./arrangement";

export class FrameView {
  readonly element: SVGGElement;

  constructor({ kind, name, key, title, frame: [x, y, width, height] }: Box, index: number) {
    const place = { transform: `translate(${x} ${y})` };
    this.element =
      kind === "frame"
        ? svg(
            "g",
            { ...place, class: "wb-frame", "data-frame": key },
            svg("rect", { class: "wb-outline", width, height, rx: 9 }),
            svg(
              "g",
              { class: "wb-header", "data-box": index },
              svg("title", {}, `${key}: click to close`),
              svg("rect", { width, height: FRAME_HEADER + 6, rx: 9 }),
              svg("path", { class: "wb-chevron", d: ICONS.open, transform: "translate(5 5)" }),
              svg("text", { x: 23, y: 17.5 }, title),
            ),
          )
        : svg(
            "g",
            place,
            svg("title", {}, name),
            svg("circle", { class: "wb-gate", cx: width / 2, cy: height / 2, r: 3 }),
          );
  }

  draw(): void {}
}
