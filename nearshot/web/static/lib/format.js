// Formatting of numbers, dates and paths, in the browser's locale.

const BYTE_UNITS = ["bytes", "kB", "MB", "GB", "TB"];
const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "short",
});
const MONTH_FORMAT = new Intl.DateTimeFormat(undefined, { month: "long", year: "numeric" });

/** Format a number with digit grouping, as in "1,200". */
export const formatNumber = (value) => value.toLocaleString();

/** Format a count with a regular English noun, as in "1 file" or "2 files". */
export const formatCount = (count, noun) =>
  `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Format an ISO 8601 time, as in "8 Apr 2024, 12:00". */
export const formatDateTime = (isoTime) => DATE_TIME_FORMAT.format(new Date(isoTime));

/** Format the month of an ISO 8601 time, as in "April 2024". */
export const formatMonth = (isoTime) => MONTH_FORMAT.format(new Date(isoTime));

/** Format a size in pixels, as in "96 × 64". */
export const formatDimensions = ({ width, height }) => `${width} × ${height}`;

/** Convert the first character of `text` to upper case. */
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Format a byte count in decimal units with three significant digits, as in "1.25 MB". */
export function formatBytes(byteCount) {
  const magnitude = Math.floor(Math.log10(Math.max(byteCount, 1)) / 3);
  const unitIndex = Math.min(magnitude, BYTE_UNITS.length - 1);
  const roundedValue = Number((byteCount / 1000 ** unitIndex).toPrecision(3));
  return `${formatNumber(roundedValue)} ${BYTE_UNITS[unitIndex]}`;
}

function findLastSeparator(path) {
  // In a POSIX path, a backslash is an ordinary character.
  return path.lastIndexOf(path.startsWith("/") ? "/" : "\\");
}

/** Return the last component of an absolute POSIX or Windows path. */
export const getFileName = (path) => path.slice(findLastSeparator(path) + 1);

/** Return the parent of an absolute POSIX or Windows path. The parent of "/a.jpg" is "/". */
export const getParentDirectory = (path) => path.slice(0, Math.max(findLastSeparator(path), 1));
