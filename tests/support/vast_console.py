"""The console of the stand-in for Vast: one account's templates, endpoints and worker groups.

It follows Vast's public sources, and has their traps: costly defaults, other people's templates
in a list, names that may repeat, and a new hash for each edit of a template.
"""

import hashlib
import itertools
import json
from datetime import datetime, timezone

from aiohttp import web

ACCOUNT_KEY = "account-key-of-the-tests"
USER_ID = 7

_TEMPLATE_DEFAULTS = {
    "tag": "latest",
    "env": "",
    "runtype": "args",
    "private": False,
    "recommended_disk_space": 8,
}
_ENDPOINT_DEFAULTS = {
    "endpoint_name": "default-endpoint",
    "endpoint_state": "active",
    "min_load": 10.0,
    "min_cold_load": 0.0,
    "target_util": 0.9,
    "cold_mult": 2.5,
    "cold_workers": 5,
    "max_workers": 20,
}
_GROUP_DEFAULTS = {
    "min_load": 1.0,
    "target_util": 0.9,
    "cold_mult": 3.0,
    "cold_workers": 3,
    "max_workers": 20,
    "test_workers": 3,
    "gpu_ram": 24,
}
_DEFAULT_SEARCH = "verified=true rentable=true rented=false"
_NOT_STORED = ("client_id", "api_key", "autoscaler_instance", "endptjob_id", "autojob_id")
_NOT_HASHED = ("id", "hash_id", "creator_id", "created_at")


def refusal(kind, message):
    body = {"success": False, "error": "invalid_args", "msg": message}
    return kind(text=json.dumps(body), content_type="application/json")


class Console:
    """Each handler takes a `Call` and returns the reply's fields.

    `remove_workers` takes an endpoint's id, and returns the fields of a deletion's reply.
    """

    def __init__(self, remove_workers):
        self.templates, self.endpoints, self.groups = {}, {}, {}
        self.ids = itertools.count(100)
        self._remove_workers = remove_workers

    def handlers(self):
        endpoints, groups = "/api/v0/endptjobs/", "/api/v0/{_:workergroups|autojobs}/"
        return {
            ("GET", "/api/v0/users/current{_:/?}"): lambda _: {"id": USER_ID},
            ("GET", "/api/v0/template/"): self._list_templates,
            ("POST", "/api/v0/template/"): self._create_template,
            ("PUT", "/api/{_:v0|v1}/template/"): self._update_template,
            ("DELETE", "/api/v0/template/"): self._delete_template,
            ("GET", endpoints): lambda _: {"results": list(self.endpoints.values())},
            ("GET", endpoints + "{id}/"): lambda call: {"result": _find(self.endpoints, call.id)},
            ("POST", endpoints): lambda call: {"result": self.add_endpoint(**call.body)["id"]},
            ("PUT", endpoints + "{id}/"): self._update_endpoint,
            ("DELETE", endpoints + "{id}/"): self._delete_endpoint,
            ("GET", groups): lambda _: {"results": list(self.groups.values())},
            ("POST", groups): lambda call: {"id": self.add_group(**call.body)["id"]},
            ("PUT", groups + "{id}/"): self._update_group,
            ("DELETE", groups + "{id}/"): self._delete_group,
        }

    def add_template(self, creator_id=USER_ID, **fields):
        """An equal template of the same creator is returned, and not made again."""
        template = _hashed(_TEMPLATE_DEFAULTS | _given(fields))
        for other in self.templates.values():
            if (other["hash_id"], other["creator_id"]) == (template["hash_id"], creator_id):
                return other
        return self._store(self.templates, template | {"creator_id": creator_id})

    def add_endpoint(self, **fields):
        endpoint = self._store(self.endpoints, _ENDPOINT_DEFAULTS | _given(fields))
        endpoint["user_id"] = USER_ID
        return self.expire_key(endpoint)

    def expire_key(self, endpoint):
        """/route/ refuses the endpoint's key from now on, and the list has a new one."""
        endpoint["api_key"] = f"endpoint-key-{next(self.ids)}"
        return endpoint

    def add_group(self, **fields):
        return self._store(self.groups, self._group(_GROUP_DEFAULTS, fields))

    def template_of(self, group):
        return self.templates[group["template_id"]]

    def _store(self, items, fields):
        item = fields | {"id": next(self.ids), "created_at": datetime.now(timezone.utc).isoformat()}
        items[item["id"]] = item
        return item

    def _list_templates(self, call):
        filters = json.loads(call.query.get("select_filters", "{}"))
        found = [
            {name: value for name, value in template.items() if name != "docker_login_pass"}
            for template in self.templates.values()
            if template["creator_id"] == USER_ID or not template["private"]
            if all(template.get(name) == test["eq"] for name, test in filters.items())
        ]
        return {"templates": found, "templates_found": len(found)}

    def _create_template(self, call):
        if not (call.body.get("name") and call.body.get("image")):
            raise refusal(web.HTTPBadRequest, "a template needs a name and an image")
        template = self.add_template(**call.body)
        return {"template": {name: template[name] for name in ("id", "hash_id", "name")}}

    def _update_template(self, call):
        template = self._own_template("hash_id", call.body["hash_id"])
        template |= _hashed(template | _given(call.body))
        return {"template": template}

    def _delete_template(self, call):
        del self.templates[self._own_template("id", call.body["template_id"])["id"]]
        return {}

    def _own_template(self, name, value):
        for template in self.templates.values():
            if template[name] == value and template["creator_id"] == USER_ID:
                return template
        raise refusal(web.HTTPNotFound, "no such template")

    def _update_endpoint(self, call):
        _find(self.endpoints, call.id).update(_given(call.body))
        return {}

    def _delete_endpoint(self, call):
        del self.endpoints[_find(self.endpoints, call.id)["id"]]
        self.groups = {id: g for id, g in self.groups.items() if g["endpoint_id"] != call.id}
        return self._remove_workers(call.id)

    def _update_group(self, call):
        group = _find(self.groups, call.id)
        group |= self._group(group, call.body)
        return {}

    def _delete_group(self, call):
        group = self.groups.pop(_find(self.groups, call.id, web.HTTPNotFound)["id"])
        return self._remove_workers(group["endpoint_id"])

    def _group(self, before, fields):
        """The search comes back as an object, and an update that lacks it resets it."""
        from vastai.api import query  # slow to import, and few tests need it

        fields = _given(fields)
        search = fields.pop("search_params", _DEFAULT_SEARCH)
        if isinstance(search, str):
            tables = query.offers_fields, query.offers_alias, query.offers_mult
            try:
                search = query.parse_query(search, {}, *tables)
            except ValueError as error:
                raise refusal(web.HTTPBadRequest, str(error)) from None
        group = before | fields | {"search_query": search}
        endpoint = _named(self.endpoints, group, endpoint_id="id", endpoint_name="endpoint_name")
        named = fields if fields.keys() & {"template_hash", "template_id"} else before
        template = _named(self.templates, named, template_hash="hash_id", template_id="id")
        return group | {
            "endpoint_id": endpoint["id"],
            "endpoint_name": endpoint["endpoint_name"],
            "template_id": template["id"],
            "template_hash": template["hash_id"],
        }


def _given(fields):
    return {k: v for k, v in fields.items() if v is not None and k not in _NOT_STORED}


def _hashed(template):
    content = {name: value for name, value in template.items() if name not in _NOT_HASHED}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode())
    return template | {"hash_id": digest.hexdigest()[:32]}


def _find(items, id, missing=web.HTTPBadRequest):
    if id not in items:
        raise refusal(missing, f"nothing has the id {id}")
    return items[id]


def _named(items, fields, **columns):
    """Return the item that the first of these fields names."""
    field = next((name for name in columns if name in fields), None)
    for item in items.values():
        if field and item[columns[field]] == fields[field]:
            return item
    raise refusal(web.HTTPBadRequest, f"no valid {' or '.join(columns)}")
