// The whole drawing at a glance, with the part that is on screen. Dragging in it moves the camera.
import { html, onDrag, setAttributes, svg } from "../dom";
import type { Drawing } from "../scene";
import type { Camera } from "./camera";

const MOST_BOXES = 1500;

export class Minimap {
  readonly element: HTMLElement;
  private readonly window = svg("rect", { class: "wb-window" });

  constructor(
    private readonly camera: Camera,
    drawing: Drawing,
  ) {
    const stride = Math.ceil(drawing.boxes.length / MOST_BOXES);
    const boxes = drawing.boxes.filter(
      ({ kind, inside }, index) => index % stride === 0 && (kind === "group" || !inside),
    );
    const outline = boxes.map(({ frame: [x, y, width, height] }) => `M${x} ${y + height / 2}h${width}`).join("");
    // Networks are far taller than wide, so the two directions are scaled apart.
    const attributes = { viewBox: `0 0 ${drawing.width} ${drawing.height}`, preserveAspectRatio: "none" };
    const map = svg("svg", attributes, svg("path", { d: outline }), this.window);
    this.element = html(
      "div",
      { class: "wb-minimap", "aria-hidden": "true", "data-wide": drawing.width > drawing.height },
      map,
    );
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
    this.element.hidden = height * 1.5 > this.camera.drawing.height && width * 1.5 > this.camera.drawing.width;
  }
}
