// Pans and zooms a grid by pointer, wheel and keys. Only positions scale: marks and text keep their size.

import { changed } from "./store.js";

const STEP = 1.4;
const NUDGE = 60;
const DRAG = 4;
// The most pixels that a column and a row are given when the whole grid fits.
const ROOMY = { x: 300, y: 116 };

export class Camera {
  size = { x: 800, y: 600 };
  #grid = { columns: 1, rows: 1 };
  #marginFor = () => ({ x: 0, y: 0 });
  #zoom = 1;
  // The grid's point at the middle of the picture; null while that is the grid's own middle.
  #centre = null;
  #drag = null;
  #watched = null;
  #observer = new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width) this.size = { x: contentRect.width, y: contentRect.height };
    changed();
  });

  frame(grid, marginFor) {
    this.#grid = grid;
    this.#marginFor = marginFor;
  }

  watch(element) {
    if (element === this.#watched) return;
    this.#observer.disconnect();
    this.#watched = element;
    if (element) this.#observer.observe(element);
  }

  /** The pixels of a column and a row. */
  get cell() {
    const margin = this.#marginFor(this.#grid, this.size);
    const along = (axis, steps) =>
      this.#zoom * Math.min(ROOMY[axis], (this.size[axis] - 2 * margin[axis]) / Math.max(1, steps - 1));
    return { x: along("x", this.#grid.columns), y: along("y", this.#grid.rows) };
  }

  /** A function from a node to its place in pixels. */
  projection() {
    const [cell, centre, { size }] = [this.cell, this.#middle(), this];
    return ({ column, row }) => ({
      x: size.x / 2 + (column - centre.x) * cell.x,
      y: size.y / 2 + (row - centre.y) * cell.y,
    });
  }

  fit() {
    this.#zoom = 1;
    this.#centre = null;
    changed();
  }

  /** Brings a node to the middle, near enough to read, unless it can be read already. */
  show(node) {
    const { x, y } = this.projection()(node);
    if (this.cell.x >= 40 && x > 0 && y > 0 && x < this.size.x && y < this.size.y) return;
    this.#zoom *= Math.max(1, 48 / this.cell.x);
    this.#centre = { x: node.column, y: node.row };
    changed();
  }

  /** The point that is `about` pixels from the middle stays where it is. */
  zoom(factor = STEP, about = { x: 0, y: 0 }) {
    if (factor > 1 && this.cell.x > 1.5 * ROOMY.x && this.cell.y > ROOMY.y) return;
    this.#pan(-about.x, -about.y);
    this.#zoom = Math.max(1, this.#zoom * factor);
    this.#pan(about.x, about.y);
    if (this.#zoom === 1) this.fit();
  }

  zoomOut() {
    this.zoom(1 / STEP);
  }

  handlers() {
    return {
      onwheel: (event) => {
        event.preventDefault();
        const box = event.currentTarget.getBoundingClientRect();
        const about = {
          x: event.clientX - box.left - box.width / 2,
          y: event.clientY - box.top - box.height / 2,
        };
        this.zoom(STEP ** (-Math.sign(event.deltaY) * Math.min(1, Math.abs(event.deltaY) / 100)), about);
      },
      onpointerdown: (event) => (this.#drag = { x: event.clientX, y: event.clientY }),
      onpointerup: () => (this.#drag = null),
      onpointermove: (event) => this.#follow(event),
      onkeydown: (event) => this.#press(event),
    };
  }

  #middle() {
    return this.#centre ?? { x: (this.#grid.columns - 1) / 2, y: (this.#grid.rows - 1) / 2 };
  }

  #pan(right, down) {
    const [{ x, y }, cell] = [this.#middle(), this.cell];
    const within = (at, steps) => Math.min(steps, Math.max(-1, at));
    this.#centre = {
      x: within(x - right / cell.x, this.#grid.columns),
      y: within(y - down / cell.y, this.#grid.rows),
    };
    changed();
  }

  #follow(event) {
    if (!this.#drag || !event.buttons) return;
    const [right, down] = [event.clientX - this.#drag.x, event.clientY - this.#drag.y];
    // Until it has moved a little, it may be a click.
    if (!event.currentTarget.hasPointerCapture(event.pointerId) && Math.hypot(right, down) < DRAG) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    this.#drag = { x: event.clientX, y: event.clientY };
    this.#pan(right, down);
  }

  #press(event) {
    const action = {
      ArrowLeft: () => this.#pan(NUDGE, 0),
      ArrowRight: () => this.#pan(-NUDGE, 0),
      ArrowUp: () => this.#pan(0, NUDGE),
      ArrowDown: () => this.#pan(0, -NUDGE),
      "+": () => this.zoom(),
      "=": () => this.zoom(),
      "-": () => this.zoomOut(),
      0: () => this.fit(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}
