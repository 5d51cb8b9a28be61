"""Deciding which entries of a list a principal may see."""

from ..oauth.principal import Principal
from ..wire.constants import TargetType
from ..wire.errors import RequestError
from .requirements import Requirements
from .rule_set import RuleSet
from .targets import Target
from .variants import VARIABLE_PLACEHOLDER, convert_template_to_uri

# The condition variables that have no value while a list is filtered.
_UNKNOWN_ENTRY_VARIABLES = frozenset({"args"})
_UNKNOWN_TEMPLATE_VARIABLES = frozenset({"args", "name"})


class Visibility:
    """The view of `principal` under `rule_set`. It caches decisions without a bound, so use one for each list."""

    def __init__(self, rule_set: RuleSet, principal: Principal | None) -> None:
        self._rule_set = rule_set
        self._principal = principal
        self._decisions: dict[tuple[Requirements, bytes | None], bool] = {}
        self._satisfied_indices: dict[tuple[bool, bool], tuple[set[int], set[int]]] = {}

    def is_listed(self, target_type: TargetType, name: str, tool_json: bytes | None = None) -> bool:
        """Return whether the tool, prompt or resource `name` is listed. `tool_json` is the variable `tool`."""
        try:
            requirements = self._rule_set.get_target_requirements(target_type, name)
        except RequestError:
            return False
        key = requirements, tool_json if requirements.reads_tool else None
        if key not in self._decisions:
            self._decisions[key] = requirements.is_listed(self._principal, _UNKNOWN_ENTRY_VARIABLES, tool_json)
        return self._decisions[key]

    def is_template_listed(self, template: str) -> bool:
        """Return whether any URI of the resource template `template` would be listed."""
        uri, rule_set = convert_template_to_uri(template), self._rule_set
        if VARIABLE_PLACEHOLDER not in uri:
            return self.is_listed("resources", uri)
        try:
            common = rule_set.get_target_requirements("resources", uri)
            rule_set.role_indexes["resources"].find_matching_indices(uri)  # This rejects an ambiguous URI.
        except RequestError:
            return False
        if self._is_satisfied(common):
            return True
        # A rule or a role may grant a subset of the URIs, to which the restrictions on all of them apply too.
        for is_visible in dict.fromkeys((common.is_visible, True)):
            restrictions = Requirements(
                common.matches, is_granted=True, is_granted_anonymously=True, is_visible=is_visible
            )
            if self._is_satisfied(restrictions):
                rule_indices, role_indices = self._find_satisfied_indices(common.is_visible, is_visible)
                if rule_set.selector_indexes["resources"].has_overlapping(uri, rule_indices):
                    return True
                if rule_set.role_indexes["resources"].has_overlapping(uri, role_indices):
                    return True
        return False

    def _find_satisfied_indices(self, is_template_visible: bool, is_visible: bool) -> tuple[set[int], set[int]]:
        """Return the satisfied rules and roles that grant resources, and with which a subset has `is_visible`."""
        key = is_template_visible, is_visible
        if key in self._satisfied_indices:
            return self._satisfied_indices[key]
        rule_indices, role_indices = set(), set()
        for index, rule in enumerate(self._rule_set.rules):
            if rule.resources and rule.is_granting and is_visible == (is_template_visible or rule.visible):
                matches = self._rule_set.build_matches({index}, Target("resources", ""))
                if self._is_satisfied(
                    Requirements(matches, is_granted=True, is_granted_anonymously=rule.anonymous, is_visible=is_visible)
                ):
                    rule_indices.add(index)
        for index, match in enumerate(self._rule_set.role_matches):
            if match.role.resources and is_visible == is_template_visible:
                requirements = Requirements(
                    (),
                    is_granted=True,
                    is_granted_anonymously=False,
                    role_alternatives=[[match]],
                    is_visible=is_visible,
                )
                if self._is_satisfied(requirements):
                    role_indices.add(index)
        self._satisfied_indices[key] = rule_indices, role_indices
        return rule_indices, role_indices

    def _is_satisfied(self, requirements: Requirements) -> bool:
        return requirements.is_listed(self._principal, _UNKNOWN_TEMPLATE_VARIABLES)
