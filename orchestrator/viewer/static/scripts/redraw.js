// The page is drawn from the address and from what has been fetched. Whatever changes either calls `redraw`.

let draw = () => {};
let isDue = false;

export function drawWith(drawPage) {
  draw = drawPage;
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    draw();
  });
}
