// Drives brainsprite from the data of `map_viewer.build_viewer`, in this script's parent element.
// A voxel is a cell of the maps' grid. A pixel is a cell of the finer, isotropic grid on screen.
(async (root) => {
  const AXES = ["X", "Y", "Z"];
  const data = JSON.parse(root.querySelector("script[type='application/json']").textContent);
  const select = root.querySelector("select");
  const sliders = [...root.querySelectorAll("input.position")];
  const opacitySlider = root.querySelector("input.opacity");
  const [slices, background, overlay, colourBar] = root.querySelectorAll("canvas");
  const pixelCounts = data.pixelVoxels.map((voxels) => voxels.length);

  async function inflateBytes(text) {
    const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    const chunks = [];
    for (const reader = stream.getReader(); ; ) {
      const { done, value } = await reader.read();
      if (done) return new Uint8Array(await new Blob(chunks).arrayBuffer());
      chunks.push(value);
    }
  }

  let columnCount = 0;
  const columns = Int32Array.from(await inflateBytes(data.mask), (bit) => (bit ? columnCount++ : -1));
  for (const map of data.maps) {
    const bytes = await inflateBytes(map.codes);
    map.codes = new Int16Array(columnCount).map((_, i) => bytes[i] | (bytes[columnCount + i] << 8));
    map.colours = await inflateBytes(map.colours);
  }

  function getColumn(x, y, z) {
    const [width, depth, height] = data.shape;
    const isInside = x >= 0 && x < width && y >= 0 && y < depth && z >= 0 && z < height;
    return isInside ? columns[(x * depth + y) * height + z] : -1;
  }

  const decodeValue = (map, code) => (code >> 1) * 10 ** map.exponent;
  const formatNumber = (value, digits) => String(Number(value.toPrecision(digits)));

  function paintOverlay(map) {
    const context = overlay.getContext("2d");
    const image = context.createImageData(overlay.width, overlay.height);
    const pixels = new Uint32Array(image.data.buffer);
    const palette = new Uint32Array(map.colours.buffer);
    const [low, high] = map.limits;
    const [, depth, height] = pixelCounts;
    const tilesPerRow = overlay.width / depth;
    const [xVoxels, yVoxels, zVoxels] = data.pixelVoxels;
    xVoxels.forEach((x, i) => yVoxels.forEach((y, j) => zVoxels.forEach((z, k) => {
      const code = map.codes[getColumn(x, y, z)] ?? 0;
      if (!(code & 1)) return;
      const level = Math.floor(((decodeValue(map, code) - low) / (high - low)) * palette.length);
      const row = (Math.floor(i / tilesPerRow) + 1) * height - 1 - k;
      pixels[row * overlay.width + (i % tilesPerRow) * depth + j] =
        palette[Math.max(0, Math.min(palette.length - 1, level))];
    })));
    context.putImageData(image, 0, 0);
    const bar = new ImageData(new Uint8ClampedArray(map.colours), palette.length, 1);
    colourBar.getContext("2d").putImageData(bar, 0, 0);
    root.querySelector(".low").textContent = formatNumber(low, 2);
    root.querySelector(".high").textContent = `${formatNumber(high, 2)} ${map.unit}`;
  }

  function moveToVoxel(voxel) {
    const map = data.maps[select.selectedIndex];
    AXES.forEach((axis, index) => {
      const voxels = data.pixelVoxels[index];
      const nearest = voxels.find((candidate) => candidate >= voxel[index]) ?? voxels.at(-1);
      viewer.numSlice[axis] = (voxels.indexOf(nearest) + voxels.lastIndexOf(nearest)) >> 1;
      sliders[index].value = voxel[index];
    });
    viewer.drawAll();
    const position = data.affine.slice(0, 3).map((row, index) => {
      const millimetres = row[0] * voxel[0] + row[1] * voxel[1] + row[2] * voxel[2] + row[3];
      return `${"xyz"[index]} = ${Number(millimetres.toFixed(1))}`;
    });
    const code = map.codes[getColumn(...voxel)];
    let reading = code === undefined ? "outside the mask" : data.zeroLabel;
    if (code & 1) reading = decodeValue(map, code).toFixed(Math.min(100, Math.max(0, -map.exponent)));
    root.querySelector("output").textContent = `${position.join(", ")} mm: ${reading}`;
  }

  const getSliderVoxel = () => sliders.map((slider) => slider.valueAsNumber);

  function showMap() {
    const map = data.maps[select.selectedIndex];
    paintOverlay(map);
    viewer.init();
    moveToVoxel(map.peak);
  }

  const sprite = new Image();
  sprite.src = `data:image/jpeg;base64,${data.background}`;
  await sprite.decode();
  for (const canvas of [background, overlay]) {
    canvas.width = sprite.width;
    canvas.height = sprite.height;
  }
  background.getContext("2d").drawImage(sprite, 0, 0);
  const viewerIndex = [...document.querySelectorAll(".map-viewer")].indexOf(root);
  [slices, background, overlay].forEach((canvas, index) => {
    canvas.id = `map-viewer-${viewerIndex}-${index}`;
  });
  sliders.forEach((slider, index) => {
    slider.min = data.pixelVoxels[index][0];
    slider.max = data.pixelVoxels[index].at(-1);
    slider.addEventListener("input", () => moveToVoxel(getSliderVoxel()));
  });
  root.hidden = false;
  const nbSlice = Object.fromEntries(AXES.map((axis, index) => [axis, pixelCounts[index]]));
  const viewer = brainsprite({
    canvas: slices.id,
    sprite: background.id,
    nbSlice,
    overlay: { sprite: overlay.id, nbSlice },
    crosshair: true,
    colorCrosshair: "#009E73",
    onclick: () => moveToVoxel(AXES.map((axis, i) => data.pixelVoxels[i][viewer.numSlice[axis]])),
  });
  viewer.nanValue = true; // stops brainsprite from reading values back from the colours
  select.addEventListener("change", showMap);
  opacitySlider.addEventListener("input", () => {
    viewer.overlay.opacity = opacitySlider.valueAsNumber;
    viewer.init();
    viewer.drawAll();
  });
  // brainsprite misses a drag that ends outside its canvas, and a resize by a <details> element.
  window.addEventListener("mouseup", () => slices.removeEventListener("mousemove", viewer.clickBrain));
  new ResizeObserver(() => requestAnimationFrame(() => viewer.resize() && viewer.drawAll()))
    .observe(slices.parentElement);
  showMap();
})(document.currentScript.parentElement);
