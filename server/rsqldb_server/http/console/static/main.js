// Shows the page that the address names: #/page, or #/page/name, perhaps with ?search.

import { offerSignOut } from "./api.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { pipelinePage } from "./pages/pipeline.js";
import { queryPage } from "./pages/query.js";
import { rejectsPage } from "./pages/rejects.js";
import { topicPage } from "./pages/topic.js";
import { topicsPage } from "./pages/topics.js";

// A page takes a signal that fires when it is left, and the name. It gives its element.
const PAGES = new Map([
  ["query", { title: "Query", all: queryPage, one: queryPage }],
  ["pipeline", { title: "Pipeline", all: pipelinePage, one: pipelinePage }],
  ["jobs", { title: "Jobs", all: jobsPage, one: jobPage }],
  ["topics", { title: "Topics", all: topicsPage, one: topicPage }],
  ["rejects", { title: "Rejects", all: rejectsPage, one: rejectsPage }],
]);

const main = document.querySelector("main");
let leaving = new AbortController();

function show() {
  const [, asked, encoded = ""] = location.hash.split("?")[0].split("/");
  const section = PAGES.has(asked) ? asked : "query";
  const name = new URLSearchParams(`name=${encoded}`).get("name");
  const page = PAGES.get(section);
  leaving.abort();
  leaving = new AbortController();
  document.title = [name, page.title, "RSQLDB"].filter(Boolean).join(" · ");
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  main.replaceChildren((name ? page.one : page.all)(leaving.signal, name));
  (main.querySelector("textarea") ?? main).focus({ preventScroll: true });
}

addEventListener("hashchange", show);
offerSignOut();
show();
