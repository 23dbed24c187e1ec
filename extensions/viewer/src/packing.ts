export function unpack<T>(packed: BufferSource): Promise<T> {
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

export function unpackText<T>(base64: string): Promise<T> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return unpack(bytes);
}

export function asText(packed: Blob): Promise<string> {
  const reader = new FileReader();
  reader.readAsDataURL(packed);
  return new Promise((resolve) => {
    reader.onload = () => resolve(String(reader.result).split(",")[1]);
  });
}

export function pack(content: unknown): Promise<Blob> {
  return new Response(
    new Blob([JSON.stringify(content)]).stream().pipeThrough(new CompressionStream("deflate")),
  ).blob();
}
