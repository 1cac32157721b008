// Calls to the service. The token stays in this tab's session storage.

const KEY = "llamamem";

export class ServiceError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const credentials = {
  get: () => JSON.parse(sessionStorage.getItem(KEY)),
  set: (value) => sessionStorage.setItem(KEY, JSON.stringify(value)),
  clear: () => sessionStorage.removeItem(KEY),
};

/** An id as one segment of a path. */
export function segment(id) {
  return ["", ".", ".."].includes(id) ? `=${id}` : encodeURIComponent(id);
}

export const userPath = (user) => `users/${segment(user)}`;
export const sessionPath = (user, session) => `${userPath(user)}/sessions/${segment(session)}`;

/** The parameters that have a value. */
export function parameters(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value != null));
}

export async function request(method, path, { query = {}, body } = {}) {
  const { token, tenant } = credentials.get();
  const response = await fetch(`v1/${path}?${parameters({ ...query, tenant })}`, {
    method,
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
  }).catch(() => {
    throw new ServiceError(0, "The service did not answer.");
  });
  if (!response.ok) {
    const problem = await response.json().catch(() => ({}));
    throw new ServiceError(response.status, problem.detail ?? response.statusText);
  }
  return response;
}

/** As `JSON.parse`, but a long account number in a tool's arguments is not rounded. */
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );

export const get = async (path, query) =>
  parseExactly(await (await request("GET", path, { query })).text());
export const post = async (path, body) => (await request("POST", path, { body })).json();
