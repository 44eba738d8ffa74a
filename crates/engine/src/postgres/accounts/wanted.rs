//! What a spec's users, databases and teams come to, given the roles that there are.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_api::database::access::postgres::{
    self as spec, AccessSpec, Attribute, Extension, POOLER, SUPERUSER, Team, TeamAccess,
    group_names,
};
use postgres_protocol::escape::escape_identifier;

use super::MEMBERS;
use super::roles::{Held, Mark, Role};
use crate::Passwords;

const READ_ALL: &str = "pg_read_all_data";
const WRITE_ALL: &str = "pg_write_all_data";

#[derive(Default)]
pub struct Wanted {
    /// Any other role is left alone.
    pub roles: BTreeMap<String, Role>,
    pub databases: Vec<Database>,
    pub refusals: Vec<String>,
}

pub struct Database {
    pub name: String,
    pub owner: String,
    /// Each with its owner.
    pub schemas: Vec<(String, String)>,
    pub extensions: Vec<Extension>,
    pub groups: Vec<Groups>,
}

impl Database {
    pub fn has_contents(&self) -> bool {
        !(self.schemas.is_empty() && self.extensions.is_empty() && self.groups.is_empty())
    }
}

/// The ready-made groups of a database, or of one schema.
pub struct Groups {
    pub schema: Option<String>,
    pub owner: String,
    pub writer: String,
    pub reader: String,
    /// Those whose tables they get: the owner, and every role that has its rights.
    pub creators: BTreeSet<String>,
}

/// The server would cut a longer name short, and so take it for another.
fn check_name(name: &str) -> Result<(), &'static str> {
    match name.len() {
        1..=63 if !name.contains(char::is_control) => Ok(()),
        _ => Err("a name has 1 to 63 bytes, and no control character"),
    }
}

fn check_role(name: &str) -> Result<(), &'static str> {
    let is_taken = ["postgres", "public", "none"].contains(&name)
        || ["holdfast", "pg_"].iter().any(|start| name.starts_with(start));
    if is_taken { Err("the name is the server's or Holdfast's") } else { check_name(name) }
}

/// What the names of the ready-made groups start with.
struct Stems<'a> {
    used: BTreeSet<String>,
    held: &'a BTreeMap<String, Held>,
}

impl Stems<'_> {
    fn take(&mut self, stem: String, listed: &BTreeMap<String, Role>) -> Result<(), &'static str> {
        let is_a_stranger = |name: &String| {
            !listed.contains_key(name)
                && self
                    .held
                    .get(name)
                    .is_some_and(|one| one.role.login && one.role.mark != Some(Mark::User))
        };
        if group_names(&stem).iter().any(is_a_stranger) {
            return Err(
                "one of these groups exists as a login: rename it, or list it in spec.users",
            );
        }
        self.used
            .insert(stem)
            .then_some(())
            .ok_or("another database or schema has groups of these names")
    }
}

impl Wanted {
    pub fn new(spec: &AccessSpec, passwords: &Passwords, held: &BTreeMap<String, Held>) -> Self {
        let mut wanted = Wanted::default();
        spec.users.iter().for_each(|user| wanted.add_user(user, passwords));
        if let Some(password) = passwords.get(POOLER).cloned() {
            let role = Role {
                login: true,
                password: Some(password),
                mark: Some(Mark::User),
                ..Role::default()
            };
            wanted.roles.insert(POOLER.into(), role);
        }
        wanted.add_superuser(passwords, held);
        let mut stems = Stems { used: BTreeSet::new(), held };
        spec.databases.iter().for_each(|database| wanted.add_database(database, &mut stems));
        for groups in wanted.databases.iter_mut().flat_map(|database| &mut database.groups) {
            groups.creators = with_members(&groups.owner, &wanted.roles);
        }
        wanted.keep_owners(held);
        wanted.add_teams(&spec.teams, held);
        for (name, Held { role, .. }) in held {
            if let Some(locked) =
                locked(role).filter(|_| name == POOLER || check_role(name).is_ok())
            {
                wanted.roles.entry(name.clone()).or_insert(locked);
            }
        }
        wanted
    }

    fn passes(&mut self, what: &str, name: &str, check: Result<(), &str>) -> bool {
        let name = name.replace(char::is_control, "?");
        check.map_err(|why| self.refusals.push(format!("{what} {name}: {why}"))).is_ok()
    }

    fn add_user(&mut self, user: &spec::User, passwords: &Passwords) {
        if !self.passes("role", &user.name, check_role(&user.name)) {
            return;
        }
        let check = |group: &str| match group.starts_with("holdfast") {
            true => Err("the group is Holdfast's"),
            false => check_name(group),
        };
        let subject = format!("role {} in", user.name);
        let groups =
            user.member_of.iter().filter(|group| self.passes(&subject, group, check(group)));
        let role = Role {
            member_of: groups.cloned().collect(),
            login: user.login,
            attributes: user.attributes.iter().copied().collect(),
            connection_limit: user.connection_limit.map(i32::from),
            search_path: user
                .search_path
                .iter()
                .map(|name| escape_identifier(name))
                .reduce(|all, one| all + ", " + &one),
            password: passwords.get(&user.name).cloned(),
            mark: Some(Mark::User),
        };
        self.roles.insert(user.name.clone(), role);
    }

    /// Only its password is Holdfast's, and only once a spec has given it one.
    fn add_superuser(&mut self, passwords: &Passwords, held: &BTreeMap<String, Held>) {
        let password = passwords.get(SUPERUSER).cloned();
        let is_managed = |one: &&Held| password.is_some() || one.role.mark == Some(Mark::User);
        if let Some(Held { role, .. }) = held.get(SUPERUSER).filter(is_managed) {
            let role = Role { password, mark: Some(Mark::User), ..role.clone() };
            self.roles.insert(SUPERUSER.into(), role);
        }
    }

    fn add_database(&mut self, given: &spec::Database, stems: &mut Stems) {
        if !self.passes(
            "database",
            &given.name,
            check_name(&given.name).and(check_name(&given.owner)),
        ) {
            return;
        }
        let own = self.add_groups(given.stem(None), None, &[&given.owner], stems);
        let owner = own.as_ref().map_or(&given.owner, |groups| &groups.owner).clone();
        let (mut schemas, mut groups) = (Vec::new(), Vec::from_iter(own));
        for schema in &given.schemas {
            let its = schema.owner.as_ref().unwrap_or(&owner);
            if self.passes("schema", &schema.name, check_name(&schema.name).and(check_name(its))) {
                let made = self.add_groups(
                    given.stem(Some(schema)),
                    Some(&schema.name),
                    &[its, &owner],
                    stems,
                );
                schemas.push((
                    schema.name.clone(),
                    made.as_ref().map_or(its, |made| &made.owner).clone(),
                ));
                groups.extend(made);
            }
        }
        let fits = |one: &Extension| {
            one.schema.iter().chain([&one.name]).try_for_each(|name| check_name(name))
        };
        let extensions =
            given.extensions.iter().filter(|one| self.passes("extension", &one.name, fits(one)));
        let extensions = extensions.cloned().collect();
        self.databases.push(Database {
            name: given.name.clone(),
            owner,
            schemas,
            extensions,
            groups,
        });
    }

    /// A listed user of the same name is that group, with whatever else the list gives it.
    fn add_groups(
        &mut self,
        stem: Option<String>,
        schema: Option<&String>,
        owners: &[&String],
        stems: &mut Stems,
    ) -> Option<Groups> {
        let [owner, writer, reader] = group_names(stem.as_ref()?);
        let free = stems.take(stem?, &self.roles);
        if !self.passes("role", &writer, check_role(&writer).and(free)) {
            return None;
        }
        for (group, next) in [(&owner, Some(&writer)), (&writer, Some(&reader)), (&reader, None)] {
            self.roles.entry(group.clone()).or_default().member_of.extend(next.cloned());
        }
        for name in owners.iter().filter(|name| ***name != owner) {
            match self.roles.get_mut(*name) {
                Some(role) => drop(role.member_of.insert(owner.clone())),
                None => self.refusals.push(format!(
                    "role {name}: add it to spec.users, so that it can join {owner}"
                )),
            }
        }
        let of = owners.iter().copied().cloned().collect();
        self.roles.entry(owner.clone()).or_default().mark.get_or_insert(Mark::Owners { of });
        Some(Groups { schema: schema.cloned(), owner, writer, reader, creators: BTreeSet::new() })
    }

    /// A group still owns its database or schema once the entry is gone, so their owners stay in it.
    fn keep_owners(&mut self, held: &BTreeMap<String, Held>) {
        for (group, one) in held {
            let Some(Mark::Owners { of }) = &one.role.mark else { continue };
            if self.roles.contains_key(group) {
                continue;
            }
            let is_in_it = |name: &&String| {
                held.get(*name).is_some_and(|one| one.role.member_of.contains(group))
            };
            for name in of.iter().filter(is_in_it) {
                self.roles
                    .entry(name.clone())
                    .and_modify(|role| role.member_of.extend([group.clone()]));
            }
        }
    }

    fn add_teams(&mut self, teams: &[Team], held: &BTreeMap<String, Held>) {
        let mut people = BTreeMap::<&String, (TeamAccess, BTreeSet<String>)>::new();
        for team in teams {
            let members: Vec<_> = match &team.members {
                Some(names) => names.iter().map(|name| (name, team.access)).collect(),
                // Nobody has said who is in it. Those who were stay, and gain nothing.
                None => held
                    .iter()
                    .filter_map(|(name, one)| Some((name, access_through(&one.role, team)?)))
                    .collect(),
            };
            for (name, access) in members {
                let (most, through) = people.entry(name).or_default();
                *most = access.max(*most);
                through.insert(team.name.clone());
            }
        }
        if !teams.is_empty() {
            self.roles.insert(MEMBERS.into(), Role::default());
        }
        for (name, (access, teams)) in people {
            let is_other = |one: &Held| teams_of(&one.role).is_none();
            let is_free = !self.roles.contains_key(name) && !held.get(name).is_some_and(is_other);
            let free = is_free.then_some(()).ok_or("a role that is no team member's has that name");
            if self.passes("member", name, check_role(name).and(free)) {
                self.roles.insert(name.clone(), member(access, teams));
            }
        }
    }
}

fn member(access: TeamAccess, teams: BTreeSet<String>) -> Role {
    let groups = match access {
        TeamAccess::ReadOnly => &[MEMBERS, READ_ALL][..],
        TeamAccess::ReadWrite => &[MEMBERS, READ_ALL, WRITE_ALL],
        TeamAccess::Admin => &[MEMBERS],
    };
    Role {
        login: true,
        attributes: (access == TeamAccess::Admin)
            .then_some(Attribute::Superuser)
            .into_iter()
            .collect(),
        member_of: groups.iter().map(|group| String::from(*group)).collect(),
        mark: Some(Mark::Member { teams }),
        ..Role::default()
    }
}

/// Whoever may create a role can write its comment, but cannot put it into the group of members.
fn teams_of(role: &Role) -> Option<&BTreeSet<String>> {
    let Some(Mark::Member { teams }) = &role.mark else { return None };
    role.member_of.contains(MEMBERS).then_some(teams)
}

/// What a role has from a team that it was last in.
fn access_through(role: &Role, team: &Team) -> Option<TeamAccess> {
    let has = match role.member_of.contains(WRITE_ALL) {
        _ if role.attributes.contains(&Attribute::Superuser) => TeamAccess::Admin,
        true => TeamAccess::ReadWrite,
        false => TeamAccess::ReadOnly,
    };
    (role.login && teams_of(role)?.contains(&team.name)).then_some(has.min(team.access))
}

/// What is left of one of Holdfast's roles once nothing names it.
fn locked(role: &Role) -> Option<Role> {
    let mark = match role.mark.as_ref()? {
        Mark::User => Mark::User,
        Mark::Member { .. } => Mark::Member { teams: BTreeSet::new() },
        Mark::Owners { .. } => return None,
    };
    let member_of = role.member_of.get(MEMBERS).cloned().into_iter().collect();
    Some(Role { member_of, mark: Some(mark), ..Role::default() })
}

fn with_members(group: &str, roles: &BTreeMap<String, Role>) -> BTreeSet<String> {
    let mut found = BTreeSet::from([group.to_owned()]);
    while let Some((name, _)) = roles
        .iter()
        .find(|(name, role)| !found.contains(*name) && !role.member_of.is_disjoint(&found))
    {
        found.insert(name.clone());
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn wanted(spec: Value, held: &BTreeMap<String, Role>) -> Wanted {
        let held = held
            .iter()
            .map(|(name, role)| (name.clone(), Held { role: role.clone(), grants: Vec::new() }));
        let spec = serde_json::from_value::<AccessSpec>(spec).unwrap().with_app();
        Wanted::new(&spec, &Passwords::new(), &held.collect())
    }

    #[test]
    fn ready_made_groups_cover_everyone_who_can_create_a_table() {
        let spec = json!({
            "users": [{"name": "migrator", "memberOf": ["app"]}, {"name": "bi", "memberOf": ["shop_reader"]}],
            "databases": [{"name": "shop", "roles": true, "schemas": [{"name": "s", "roles": true}]}, {"name": "shop_s", "roles": true}],
        });
        let Wanted { databases, refusals, .. } = wanted(spec, &BTreeMap::new());
        assert_eq!((&*databases[1].owner, &*databases[2].owner), ("shop_owner", "app"));
        assert_eq!(
            Vec::from_iter(&databases[1].groups[1].creators),
            ["app", "migrator", "shop_owner", "shop_s_owner"]
        );
        assert_eq!(
            refusals,
            ["role shop_s_writer: another database or schema has groups of these names"]
        );
    }

    #[test]
    fn an_owner_keeps_its_data_without_the_entry_and_no_login_becomes_a_group() {
        let shop = |owner: &str| json!({"users": [{"name": "next"}], "databases": [{"name": "shop", "roles": true, "owner": owner}]});
        let held = wanted(shop("app"), &BTreeMap::new()).roles;
        assert!(wanted(json!({}), &held).roles["app"].member_of.contains("shop_owner"));
        assert!(wanted(shop("next"), &held).roles["app"].member_of.is_empty());

        let held = [("shop_reader".into(), Role { login: true, ..Role::default() })].into();
        let Wanted { roles, refusals, .. } = wanted(shop("app"), &held);
        assert!(!roles.contains_key("shop_reader") && refusals[0].contains("exists as a login"));
    }

    #[test]
    fn a_member_takes_over_no_other_role() {
        let mark = Some(Mark::Member { teams: ["t".into()].into() });
        let held = [("manual".into(), Role { mark, ..Role::default() })].into();
        let names = ["app", "manual", "postgres", "a\0b", &"é".repeat(32), "ann"];
        let Wanted { roles, refusals, .. } =
            wanted(json!({"teams": [{"name": "t", "access": "Admin", "members": names}]}), &held);
        assert_eq!(Vec::from_iter(roles.keys()), ["ann", "app", MEMBERS, "manual"]);
        assert!(!roles["manual"].login && roles["manual"].attributes.is_empty());
        assert!(roles["app"].attributes.is_empty() && refusals.len() == 5, "{refusals:?}");
    }

    #[test]
    fn a_team_that_is_unknown_keeps_its_members_and_one_that_is_gone_does_not() {
        let team = |access: &str, members: Value| json!({"teams": [{"name": "t", "access": access, "members": members}]});
        let held = wanted(team("ReadWrite", json!(["ann"])), &BTreeMap::new()).roles;
        for access in ["ReadWrite", "Admin"] {
            assert_eq!(wanted(team(access, Value::Null), &held).roles, held);
        }
        assert!(
            !wanted(team("ReadOnly", Value::Null), &held).roles["ann"]
                .member_of
                .contains(WRITE_ALL)
        );
        for spec in [team("Admin", json!([])), json!({})] {
            let ann = wanted(spec, &held).roles["ann"].clone();
            assert!(!ann.login && Vec::from_iter(&ann.member_of) == [MEMBERS]);
        }
    }
}
