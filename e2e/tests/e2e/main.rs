//! End-to-end tests of the `regatta` command and kubectl, against real kube-apiservers and etcd.
//!
//! Tests that only add objects share one fleet. A test that stops processes, changes Clusters or counts requests gets
//! one of its own.
#![cfg(test)]

mod harness;

mod admission;
mod adoption;
mod capacity;
mod chaos;
mod chart_install;
mod charts;
mod claims;
mod cluster_api;
mod cluster_selection;
mod command_results;
mod containers;
mod custom_kinds;
mod dashboard;
mod data_retention;
mod deletion;
mod dependencies;
mod discovery;
mod doctor;
mod drift;
mod explain;
mod failover;
mod fake_apiserver;
mod fan_out_proxy;
mod faults;
mod field_ownership;
mod hub_deactivation;
mod interpreters;
mod isolation;
mod kinds;
mod library;
mod lifecycle;
mod limits;
mod maintenance;
mod member_proxy;
mod membership;
mod migration;
mod outages;
mod overrides;
mod ownership;
mod placement;
mod plan;
mod plan_offline;
mod providers;
mod quickstart;
mod replica_division;
mod restarts;
mod restore;
mod rollouts;
mod rotation;
mod runtime_faults;
mod sandbox;
mod schemas;
mod search;
mod secret_redaction;
mod servers;
mod status;
mod status_accuracy;
mod stored_formats;
mod tutorial;
mod upgrade;
mod wait;
mod wildcards;
mod works;
mod write_budget;
