// The light or dark theme: the system preference, unless the user overrides it.

const STORAGE_KEY = "runlog.theme";

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(STORAGE_KEY) ?? "system";
}

export function toggleTheme() {
  const isSystemDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const [systemTheme, oppositeTheme] = isSystemDark ? ["dark", "light"] : ["light", "dark"];
  if ((localStorage.getItem(STORAGE_KEY) ?? systemTheme) === systemTheme)
    localStorage.setItem(STORAGE_KEY, oppositeTheme);
  else localStorage.removeItem(STORAGE_KEY);
  applyTheme();
}
