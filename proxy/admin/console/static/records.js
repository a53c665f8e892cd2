// The attempts and other events that match a search, a page at a time, and the export of their records.

import { changed, current } from "./address.js";
import { download } from "./api.js";
import { ATTEMPT } from "./columns.js";
import { byId, element, fill, setText } from "./dom.js";
import { plural } from "./format.js";
import { showTable } from "./table.js";

export const PAGE = 50;

export function showRecords({ records, next }, filters) {
  const { cursor } = current().query;
  const page = (label, cursor) => element("a", { class: "button", href: changed({ cursor }) }, label);
  showTable(byId("record-table"), ATTEMPT, records.toReversed(), "No record matches. Try a longer period, or fewer filters.");
  setText(byId("records-note"), records.length ? `${plural(records.length, cursor ? "older row" : "row")}${next ? " on this page" : ""}, newest first` : "");
  fill(byId("pages"), cursor && page("Newest", null), next && page("Older", next));
  fill(byId("exports"), ["json", "csv"].map((format) => exportButton(format, filters)));
}

function exportButton(format, filters) {
  const label = `Export ${format.toUpperCase()}`;
  const button = element("button", { click: save }, label);

  async function save() {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    setText(button, "Exporting…");
    setText(byId("export-problem"), "");
    await download("records/export", { ...filters, format }, `egressgate-records.${format}`)
      .catch((error) => setText(byId("export-problem"), `Nothing was exported. ${error.message}`));
    button.ariaDisabled = "false";
    setText(button, label);
  }

  return button;
}
