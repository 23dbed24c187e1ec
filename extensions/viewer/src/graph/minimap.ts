// The whole drawing at a glance, with the part that is on screen. Dragging in it moves the camera.
import { html, onDrag, setAttributes, svg } from "../dom";
import type { Box, Drawing } from "../scene";
import type { Camera } from "./camera";

const MOST_BOXES = 1500;
const LEAST_WIDE = 1500;

export class Minimap {
  readonly element: HTMLElement;
  /** Then it belongs below the drawing, and not beside it. */
  readonly isWide: boolean;
  private readonly window = svg("rect", { class: "wb-window" });

  constructor(
    private readonly camera: Camera,
    drawing: Drawing,
  ) {
    const stride = Math.ceil(drawing.boxes.length / MOST_BOXES);
    const stroke = ({ kind, inside, frame: [x, y, width, height] }: Box, index: number) => {
      if (kind === "section") return `M${x + width / 2} ${y}v${height}`;
      return index % stride === 0 && (kind === "group" || !inside) ? `M${x} ${y + height / 2}h${width}` : "";
    };
    const outline = drawing.boxes.map(stroke).join("");
    // Networks are far taller than wide, so the two directions are scaled apart.
    const attributes = { viewBox: `0 0 ${drawing.width} ${drawing.height}`, preserveAspectRatio: "none" };
    const map = svg("svg", attributes, svg("path", { d: outline }), this.window);
    this.isWide = drawing.width > Math.max(2 * drawing.height, LEAST_WIDE);
    this.element = html("div", { class: "wb-minimap", "aria-hidden": "true" }, map);
    onDrag(map, (event) => {
      const { left, top, width, height } = map.getBoundingClientRect();
      camera.moveTo(
        ((event.clientX - left) / width) * drawing.width,
        ((event.clientY - top) / height) * drawing.height,
      );
    });
  }

  draw(): void {
    const [x, y, width, height] = this.camera.visible;
    setAttributes(this.window, { x, y, width, height });
    const { drawing } = this.camera;
    // It keeps its room, or the drawing would jump at a zoom.
    setAttributes(this.element, { "data-needless": height * 1.2 > drawing.height && width * 1.2 > drawing.width });
  }
}
