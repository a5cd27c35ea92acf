mod cleaning;
mod estimates;
mod reading;
mod screening;
