// Drag to pan, wheel to scroll, pinch or Ctrl and wheel to zoom, and click.
import type { Camera } from "./camera";

const DRAG_PIXELS = 4;

export function listenForGestures(surface: SVGSVGElement, camera: Camera, onClick: (target: Element) => void): void {
  let press: { target: Element; x: number; y: number; fromX: number; fromY: number; dragged: boolean } | null = null;
  surface.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || (event.target as Element).closest("button, input")) return;
    const { clientX: x, clientY: y } = event;
    press = { target: event.target as Element, x, y, fromX: camera.x, fromY: camera.y, dragged: false };
    surface.setPointerCapture(event.pointerId);
  });
  surface.addEventListener("pointermove", (event) => {
    if (!press) return;
    const [right, down] = [event.clientX - press.x, event.clientY - press.y];
    press.dragged ||= Math.hypot(right, down) > DRAG_PIXELS;
    if (press.dragged) camera.moveTo(press.fromX - right / camera.scale, press.fromY - down / camera.scale);
  });
  surface.addEventListener("pointerup", () => {
    if (press && !press.dragged) onClick(press.target);
  });
  surface.addEventListener("lostpointercapture", () => {
    press = null;
  });
  surface.addEventListener(
    "wheel",
    (event) => {
      const zooms = event.ctrlKey || event.metaKey;
      // Until the viewer has been clicked, the wheel belongs to the notebook that is being scrolled past it.
      if (!zooms && !surface.closest(".wb")?.matches(":focus-within")) return;
      event.preventDefault();
      const [right, down] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? 16 : 1));
      if (zooms || camera.showsAll) {
        const { left, top, width, height } = surface.getBoundingClientRect();
        const factor = Math.exp((-Math.sign(down) * Math.min(Math.abs(down), 25)) / 120);
        camera.zoom(factor, event.clientX - left - width / 2, event.clientY - top - height / 2);
      } else camera.moveTo(camera.x + right / camera.scale, camera.y + down / camera.scale);
    },
    { passive: false },
  );
}
