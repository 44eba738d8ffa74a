//! End-to-end tests, on the lab. `cargo xtask test` leaves out the modules named `long_tail`.

/// Runs each of these functions, which take the kind, on PostgreSQL and on MySQL. For MySQL, the
/// second list is part of the long tail.
macro_rules! on_each_engine {
    (core: [$($core:ident),* $(,)?] $(, core_for_postgres: [$($rest:ident),* $(,)?])? $(,)?) => {
        mod postgres {
            on_each_engine!(@tests Postgres, super: $($core)* $($($rest)*)?);
        }
        mod mysql {
            on_each_engine!(@tests MySQL, super: $($core)*);
            $(mod long_tail {
                use super::super as file;
                on_each_engine!(@tests MySQL, file: $($rest)*);
            })?
        }
    };
    (@tests $kind:ident, $home:tt: $($test:ident)*) => {
        $(#[tokio::test]
        async fn $test() {
            $home::$test(holdfast_api::database::Kind::$kind).await;
        })*
    };
}

mod access;
mod admission;
mod archive;
mod backups;
mod busy;
mod day_two;
mod disaster;
mod drills;
mod drivers;
mod etcd;
mod examples;
mod failover;
mod guards;
mod in_place;
mod lifecycle;
mod load;
mod merging;
mod moves;
mod mysql;
mod older;
mod operator;
mod rejoin;
mod rollout;
mod safety;
mod schedules;
mod snapshots;
mod stores;
mod switchover;
mod webhooks;
