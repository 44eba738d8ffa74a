//! A database, and inside it the schemas, the ready-made groups' privileges and the extensions.

use anyhow::Result;
use holdfast_api::database::access::postgres::Extension;
use postgres_protocol::escape::{escape_identifier as quoted, escape_literal};
use tokio_postgres::Client;

use super::Refusals;
use super::wanted::{Database, Groups};

/// A kind of object that the ready-made groups have privileges on.
struct Class {
    /// As `pg_default_acl` and GRANT name it.
    code: &'static str,
    word: &'static str,
    /// The kinds in `pg_class`, of which schemas have none.
    kinds: Option<&'static str>,
    reader: &'static str,
    writer: Option<&'static str>,
}

const CLASSES: [Class; 3] = [
    Class { code: "n", word: "SCHEMA", kinds: None, reader: "USAGE", writer: None },
    Class {
        code: "r",
        word: "TABLE",
        kinds: Some("{r,p,v,m,f}"),
        reader: "SELECT",
        writer: Some("INSERT, UPDATE, DELETE"),
    },
    Class {
        code: "S",
        word: "SEQUENCE",
        kinds: Some("{S}"),
        reader: "SELECT",
        writer: Some("USAGE, UPDATE"),
    },
];

pub async fn ensure_database(
    session: &Client,
    Database { name, owner, .. }: &Database,
) -> Result<()> {
    let query = "SELECT pg_get_userbyid(datdba)::text FROM pg_database WHERE datname = $1";
    let (database, role) = (quoted(name), quoted(owner));
    let statement = match text(session, query, name).await? {
        // template1 cannot be copied while anyone is connected to it.
        None => format!("CREATE DATABASE {database} OWNER {role} TEMPLATE template0"),
        Some(held) if held != *owner => format!("ALTER DATABASE {database} OWNER TO {role}"),
        Some(_) => return Ok(()),
    };
    Ok(session.batch_execute(&statement).await?)
}

pub async fn ensure(session: &Client, database: &Database, refusals: &mut Refusals) -> Result<()> {
    let subject = |what: &str, name: &str| format!("{what} {name} in {}", database.name);
    for (name, owner) in &database.schemas {
        refusals.note(&subject("schema", name), ensure_schema(session, name, owner).await)?;
    }
    for groups in &database.groups {
        let schemas = database.schemas.iter().map(|(name, _)| name);
        for schema in schemas.filter(|name| groups.schema.as_ref().is_none_or(|own| own == *name)) {
            refusals.note(
                &subject("role", &groups.reader),
                open_schema(session, schema, &groups.reader).await,
            )?;
        }
        for creator in &groups.creators {
            refusals.note(&subject("role", creator), share(session, groups, creator).await)?;
        }
    }
    for extension in &database.extensions {
        refusals.note(
            &subject("extension", &extension.name),
            ensure_extension(session, extension).await,
        )?;
    }
    Ok(())
}

async fn text(session: &Client, query: &str, name: &str) -> Result<Option<String>> {
    Ok(session.query_opt(query, &[&name]).await?.map(|row| row.try_get(0)).transpose()?)
}

async fn ensure_schema(session: &Client, name: &str, owner: &str) -> Result<()> {
    let query = "SELECT pg_get_userbyid(nspowner)::text FROM pg_namespace WHERE nspname = $1";
    let (schema, role) = (quoted(name), quoted(owner));
    let statement = match text(session, query, name).await? {
        None => format!("CREATE SCHEMA {schema} AUTHORIZATION {role}"),
        Some(held) if held != owner => format!("ALTER SCHEMA {schema} OWNER TO {role}"),
        Some(_) => return Ok(()),
    };
    Ok(session.batch_execute(&statement).await?)
}

async fn open_schema(session: &Client, schema: &str, reader: &str) -> Result<()> {
    let query = "SELECT FROM pg_namespace, aclexplode(nspacl) WHERE nspname = $1 AND pg_get_userbyid(grantee) = $2";
    if session.query(query, &[&schema, &reader]).await?.is_empty() {
        session
            .batch_execute(&format!(
                "GRANT USAGE ON SCHEMA {} TO {}",
                quoted(schema),
                quoted(reader)
            ))
            .await?;
    }
    Ok(())
}

/// Gives the groups what `creator` will create, and the first time, what it has.
async fn share(session: &Client, groups: &Groups, creator: &str) -> Result<()> {
    let schema = &groups.schema;
    let query = "SELECT defaclobjtype::text, pg_get_userbyid(grantee)::text
                 FROM pg_default_acl LEFT JOIN pg_namespace n ON n.oid = defaclnamespace, aclexplode(defaclacl)
                 WHERE pg_get_userbyid(defaclrole) = $1 AND nspname IS NOT DISTINCT FROM $2";
    let held = session.query(query, &[&creator, schema]).await?;
    let within =
        schema.as_ref().map_or(String::new(), |name| format!(" IN SCHEMA {}", quoted(name)));
    let mut statements = Vec::new();
    for class in CLASSES.iter().filter(|class| class.kinds.is_some() || schema.is_none()) {
        for (group, privileges) in
            [(&groups.reader, Some(class.reader)), (&groups.writer, class.writer)]
        {
            let is_held = held.iter().any(|row| (row.get(0), row.get(1)) == (class.code, &**group));
            let Some(privileges) = privileges.filter(|_| !is_held) else { continue };
            let (word, [role, group]) = (class.word, [creator, group].map(quoted));
            statements.push(format!("ALTER DEFAULT PRIVILEGES FOR ROLE {role}{within} GRANT {privileges} ON {word}S TO {group}"));
            let existing = owned(session, class, creator, schema).await?;
            statements.extend(
                existing.map(|names| format!("GRANT {privileges} ON {word} {names} TO {group}")),
            );
        }
    }
    if !statements.is_empty() {
        session.batch_execute(&statements.join("; ")).await?;
    }
    Ok(())
}

/// The names of a role's objects, as the server has quoted them.
async fn owned(
    session: &Client,
    class: &Class,
    role: &str,
    schema: &Option<String>,
) -> Result<Option<String>> {
    let (name, from, owner) = match class.kinds {
        Some(kinds) => (
            "format('%I.%I', nspname, relname)",
            format!("JOIN pg_class ON relnamespace = n.oid AND relkind = ANY('{kinds}')"),
            "relowner",
        ),
        None => ("quote_ident(nspname)", String::new(), "nspowner"),
    };
    let query = format!(
        "SELECT string_agg({name}, ', ') FROM pg_namespace n {from}
         WHERE pg_get_userbyid({owner}) = $1 AND nspname = coalesce($2, nspname) AND NOT starts_with(nspname, 'pg_')"
    );
    Ok(session.query_one(&query, &[&role, schema]).await?.try_get(0)?)
}

async fn ensure_extension(
    session: &Client,
    Extension { name, schema, version }: &Extension,
) -> Result<()> {
    let of = |column: &str| {
        format!(
            "SELECT {column}::text FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace WHERE extname = $1"
        )
    };
    let extension = quoted(name);
    if text(session, &of("extname"), name).await?.is_none() {
        let version = version
            .as_ref()
            .map_or(String::new(), |one| format!(" VERSION {}", escape_literal(one)));
        // With CASCADE, an extension that insists on another schema gets that.
        let schema = quoted(schema.as_deref().unwrap_or("public"));
        session
            .batch_execute(&format!(
                "CREATE EXTENSION {extension} SCHEMA {schema}{version} CASCADE"
            ))
            .await?;
    }
    let changes = [
        ("nspname", schema, schema.as_ref().map(|one| format!("SET SCHEMA {}", quoted(one)))),
        (
            "extversion",
            version,
            version.as_ref().map(|one| format!("UPDATE TO {}", escape_literal(one))),
        ),
    ];
    for (column, wanted, change) in changes {
        if let Some(change) = change
            && text(session, &of(column), name).await? != *wanted
        {
            session.batch_execute(&format!("ALTER EXTENSION {extension} {change}")).await?;
        }
    }
    Ok(())
}
